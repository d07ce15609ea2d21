"""The caller's side: `@remote` and `Job`."""
