from served_models import adapter_folders, served  # noqa: F401
