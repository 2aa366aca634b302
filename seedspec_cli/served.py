"""The base and the adapters that a server has, by the names that requests give them."""

from seedspec import Client, ModelInfo
from seedspec.errors import UnknownModelError


class Served:
    """What the server had when it was asked."""

    def __init__(self, client: Client) -> None:
        models = client.models()
        self.base, self.by_name = models[0], {model.name: model for model in models[::-1]}

    def named(self, name: str | None) -> ModelInfo:
        """Returns the base for None. Raises UnknownModelError for a name that is not served."""
        if name is None:
            return self.base
        if name not in self.by_name:
            raise UnknownModelError(name, self.base.name, len(self.by_name) - 1)
        return self.by_name[name]
