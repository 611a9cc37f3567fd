"""What a call into libpace needs: its arrays, its stream, plans and device memory."""
