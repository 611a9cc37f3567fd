"""What a table is: its description, its dtypes and its algebra."""
