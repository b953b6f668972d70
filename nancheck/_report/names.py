"""The names that one model gives to modules and tensors."""

from torch import Tensor, nn

from nancheck._inventory import clean_name


class Names:
    def __init__(self, model: nn.Module | None) -> None:
        named = () if model is None else model.named_modules()
        self._modules = {module: clean_name(name) for name, module in named}
        self._tensors: dict[int, tuple[str, nn.Module]] = {}
        for module, prefix in self._modules.items():
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for name, tensor in own:
                self._tensors.setdefault(
                    id(tensor), (clean_name(f"{prefix}.{name}").strip("."), module)
                )

    def module(self, module: nn.Module | None) -> str | None:
        return None if module is None else self._modules.get(module)

    def tensor(self, tensor: Tensor | None) -> str | None:
        return self._tensors.get(id(tensor), (None, None))[0]

    def owner(self, tensor: Tensor | None) -> nn.Module | None:
        return self._tensors.get(id(tensor), (None, None))[1]

    def phrase(self, module: nn.Module) -> str:
        name = self.module(module)
        if name is None:
            return f"another model's {type(module).__name__}"
        return f"`{name}`" if name else "the model"
