"""approximate and sweep on small random-weight models of well-known architectures."""

import itertools

import pytest

import pypace
from torch_cases import assert_equal, torch, values

transformers = pytest.importorskip("transformers")
approximate, sweep = pypace.torch.approximate, pypace.torch.sweep
assert_close = torch.testing.assert_close

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 64}
# The model's class, its configuration, and the activations and norms of a forward pass.
ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", {**SIZES, "bos_token_id": 0, "eos_token_id": 0}, 2, 5),
    "llama": ("LlamaForCausalLM", {**WIDE, "num_key_value_heads": 2}, 2, 5),
    "bert": ("BertForMaskedLM", WIDE, 3, 6),
    "vit": ("ViTForImageClassification", {**WIDE, "image_size": 16, "patch_size": 4}, 2, 5),
}
each_attention = pytest.mark.parametrize("attention", ["eager", "sdpa"])
causal = pytest.mark.parametrize("name", ["gpt2", "llama"])


def build(name, attention="sdpa", device="cpu"):
    """A model, and a batch whose second row is padded on the left."""
    torch.manual_seed(0)
    class_name, sizes = ARCHITECTURES[name][:2]
    kind = getattr(transformers, class_name)
    options = {"vocab_size": 50, "initializer_range": 0.2, "attn_implementation": attention}
    model = kind(kind.config_class(**sizes, **options)).eval().to(device)
    if name == "vit":
        return model, {"pixel_values": values((2, 3, 16, 16), device, torch.float32)}
    mask = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    batch = {"input_ids": torch.randint(50, (2, 12)), "attention_mask": mask}
    return model, {key: tensor.to(device) for key, tensor in batch.items()}


@each_attention
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_site_is_replaced_and_the_error_falls(torch_library, name, attention):
    model, batch = build(name, attention, torch_library.device)
    exact, errors = model(**batch).logits, []
    for pieces, degree in [(4, 1), (8, 2), (32, 3)]:
        with approximate(model, pieces, degree) as report:
            errors.append(float((model(**batch).logits - exact).detach().abs().max()))
    activations, norms = ARCHITECTURES[name][2:]
    assert report.replaced == {"activation": activations, "softmax": 2, "norm": norms}
    assert set(report.left_exact) == ({"sin", "cos"} if name == "llama" else set())
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 2e-3
    assert_equal(model(**batch).logits, exact)


@causal
@each_attention
@pytest.mark.parametrize("options", [{}, {"arithmetic": "pace", "dtype": "float16"}], ids=str)
def test_a_later_token_never_changes_an_earlier_logit(torch_library, name, attention, options):
    model, batch = build(name, attention, torch_library.device)
    tokens = batch["input_ids"]
    changed = torch.cat([tokens[:, :7], (tokens[:, 7:] + 1) % 50], 1)
    with approximate(model, 4, 1, **options), torch.no_grad():
        first, second = model(tokens).logits, model(changed).logits
    assert first.isfinite().all()
    assert torch.equal(first[:, :7], second[:, :7])
    assert not torch.equal(first[:, 7:], second[:, 7:])


@causal
@each_attention
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_low_precision(torch_library, name, attention, precision):
    model, batch = build(name, attention, torch_library.device)
    exact, real = model(**batch).logits, batch["attention_mask"].bool()
    model.to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    with torch.autocast(torch_library.device, torch.bfloat16, enabled=precision == "autocast"):
        dtype = model(**batch).logits.dtype
        with approximate(model, 32, 3):
            logits = model(**batch).logits
    assert logits.dtype == dtype
    assert (logits - exact)[real].abs().mean() < 0.05


@causal
@pytest.mark.parametrize("reentrant", [False, True])
def test_fine_tuning_with_gradient_checkpointing(name, reentrant):
    def parameter_gradients(checkpointing):
        model, batch = build(name)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with approximate(model.train(), 4, 1):
            loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(parameter_gradients(True), parameter_gradients(False))


@causal
def test_generation_approximates_the_model_but_not_the_sampling(name):
    model, batch = build(name)
    with approximate(model) as report:
        model.generate(**batch, min_new_tokens=3, max_new_tokens=3, do_sample=True, pad_token_id=0)
    assert report.replaced == {"activation": 6, "softmax": 6, "norm": 15}


@causal
def test_a_saved_model_and_recipe_give_the_same_logits_and_tokens(name, tmp_path):
    model, batch = build(name)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with approximate(model, 4, 1):
        tokens = model.generate(**batch, **options, use_cache=False)
    pypace.torch.convert(model, pypace.torch.Recipe(4, 1)).save_pretrained(tmp_path)
    pypace.torch.Recipe.of(model).save(tmp_path / "recipe.json")
    loaded = type(model).from_pretrained(tmp_path)
    pypace.torch.convert(loaded, pypace.torch.Recipe.load(tmp_path / "recipe.json"))
    assert_equal(loaded(**batch).logits, model(**batch).logits)
    assert_equal(loaded.generate(**batch, **options), tokens)


def test_generation_through_a_wrapper_leaves_the_sampling_exact_too():
    class Adapter(torch.nn.Module):
        def generate(self, **options):
            return self.base.generate(**options)

    model = Adapter()
    model.base, batch = build("gpt2")
    with approximate(model) as report:
        model.generate(**batch, max_new_tokens=1, do_sample=True, pad_token_id=0)
    assert (report.replaced["softmax"], report.left_exact) == (2, {})


def test_every_activation_of_transformers_is_replaced_or_named():
    x = values((4, 50), dtype=torch.float32)
    for name in transformers.activations.ACT2FN.keys() - {"linear"}:
        module = transformers.activations.ACT2FN[name]
        with approximate(module, 32, 3) as report:
            y = module(x)
        assert report.replaced["activation"] or report.left_exact, name
        assert (y - module(x)).abs().max() < 1e-3, name


def test_sweep_gives_each_run_the_cache_as_it_was():
    model, batch = build("llama")
    cache = model(batch["input_ids"][:, :2]).past_key_values
    rest = {**batch, "input_ids": batch["input_ids"][:, 2:], "past_key_values": cache}
    (cached,) = sweep(model, rest, 4, 1, progress=False)
    assert cache.get_seq_length() == 2
    rest["input_ids"][1, 0] += 1  # padding, which does not count
    assert sweep(model, rest, 4, 1, progress=False) == [pytest.approx(cached)]
    assert sweep(model, rest, 32, 3, progress=False)[0]["kl"] < 1e-8


def test_sweep_gives_the_divergence_and_agreement_of_each_setting(torch_library):
    model, batch = build("gpt2", device=torch_library.device)
    short = {"input_ids": batch["input_ids"][:1, :5]}
    records = sweep(model.train(), iter([batch, short]), [4, 16], [1, 2], progress=False)
    assert all(module.training for module in model.modules())
    assert [(r["pieces"], r["degree"]) for r in records] == [*itertools.product([4, 16], [1, 2])]
    assert records[0]["kl"] > records[2]["kl"] > records[3]["kl"] > 0

    def log_probabilities():
        real = model(**batch).logits[batch["attention_mask"].bool()]
        return torch.cat([real, model(**short).logits[0]]).detach().double().log_softmax(-1)

    model.eval()
    exact = log_probabilities()
    with approximate(model, 4, 1):
        coarse = log_probabilities()
    kl = torch.nn.functional.kl_div(coarse, exact, reduction="batchmean", log_target=True)
    top1 = (coarse.argmax(-1) == exact.argmax(-1)).double().mean()
    measures = {"kl": pytest.approx(float(kl), rel=1e-3), "top1": pytest.approx(float(top1))}
    assert records[0] == {"pieces": 4, "degree": 1, "kinds": "all", **measures}


def test_sweep_over_kinds_with_a_metric_a_progress_bar_and_a_plot(capsys):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("tqdm")
    model, batch = build("vit")

    def metric(output, exact):
        return {"largest": (output.logits - exact.logits).abs().max()}

    kinds = ["norm", ("softmax", "activation"), ()]
    records = sweep(model, [batch], [4, 8], 1, kinds=kinds, metric=metric)
    assert "6/6" in capsys.readouterr().err
    frame = pandas.DataFrame(records)
    assert list(frame.columns) == ["pieces", "degree", "kinds", "largest"]
    assert list(frame.kinds[:3]) == ["norm", "activation+softmax", "none"]
    assert list(frame.largest > 0) == [True, True, False] * 2
    (axes,) = records.plot().axes
    assert list(axes.lines[0].get_ydata()) == list(frame.largest[::3])


def test_sweep_gives_the_change_in_a_models_own_loss():
    model, batch = build("llama")
    batch["labels"] = batch["input_ids"]
    with approximate(model, 4, 1):
        loss = model(**batch).loss
    (record,) = sweep(model, batch, 4, 1, progress=False)
    assert record["loss_change"] == pytest.approx((loss - model(**batch).loss).item(), abs=1e-5)


def test_sweep_on_the_hardwares_numbers():
    model, batch = build("llama")
    wide, half = (
        sweep(model, batch, 16, 2, progress=False, **options)[0]["kl"]
        for options in ({}, {"arithmetic": "pace", "dtype": "float16"})
    )
    assert wide < half < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"batches": []}, "batches"), ({"pieces": []}, "pieces"), ({"kinds": ["gelu"]}, "'gelu'")],
)
def test_sweep_names_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(torch.nn.GELU(), **{"batches": [values(3)], "progress": False, **options})
