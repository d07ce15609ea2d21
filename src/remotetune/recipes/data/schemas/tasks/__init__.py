"""Each task's `Schema`, in a module with the task's name, where `schema_of` finds it."""
