"""Refusing a callback that was written for another trainer, whose hooks the loop would never call."""

import inspect

from mindtrain.errors import InputError

HOOKS = ("on_train_begin", "on_first_evaluation", "needs_state_at", "on_step_end", "on_train_end", "close")
_OLDER_MINDSPORE_HOOKS = ("begin", "end", "epoch_begin", "epoch_end", "step_begin", "step_end")


def require_known_hooks(callback: type, key: str) -> None:
    own_classes = [base for base in callback.__mro__ if base.__module__.partition(".")[0] != "mindspore"]
    methods = [(name, value) for base in own_classes for name, value in vars(base).items() if inspect.isfunction(value)]
    # A method that the class calls by itself is a helper, whatever its name.
    called = {name for own, method in methods for name in method.__code__.co_names if name != own}
    problems = [
        f"{key}: {callback.__name__}.{name} would never be called. Use {_nearest_hook(name)}."
        for name, _ in methods
        if (name.startswith("on_") or name in _OLDER_MINDSPORE_HOOKS) and name not in (*HOOKS, *called)
    ]
    if not all(hasattr(callback, hook) for hook in HOOKS):
        problems.append(f"{key}: {callback.__name__} should derive from mindtrain.training.callbacks.Callback.")
    if problems:
        raise InputError(*problems)


def _nearest_hook(name: str) -> str:
    if any(word in name for word in ("step", "epoch", "batch", "eval", "log", "save")):
        return "on_step_end(self, trainer, metrics), whose metrics have the epoch and any evaluation"
    return "on_train_begin(self, trainer)" if name.endswith(("begin", "start")) else "on_train_end(self, trainer)"
