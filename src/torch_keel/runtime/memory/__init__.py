"""Where storages live."""
