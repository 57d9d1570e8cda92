"""Classes from MindFormers' registry, for a `type` that we lack. Only its schedules and tokenizers fit our loop."""

import functools
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain import registry
from mindtrain.compat.importing import mindformers_module
from mindtrain.errors import InputError, MindtrainError, MissingInput

_THEIR_KINDS = {"schedule": "lr", "tokenizer": "tokenizer"}
_NOT_SCHEDULES = ("Cell", "LearningRateSchedule", "LearningRateWiseLayer")
_WHOLE_RUN = -1


def usable_classes(kind: str) -> dict[str, type]:
    if kind not in _THEIR_KINDS:
        return {}
    theirs = mindformers_module("tools.register").MindFormerRegister.registry.get(_THEIR_KINDS[kind], {})
    # Their registry keeps the classes of a `register_path` that has failed or been replaced.
    return {name: cls for name, cls in theirs.items() if name not in _NOT_SCHEDULES and cls.__module__ in sys.modules}


@functools.cache
def adapted(kind: str, name: str, theirs: type) -> type:
    """Return a class of our shape, whose keys are the named arguments of theirs."""
    base, own = (_Schedule, {"run_steps": int}) if kind == "schedule" else (_Tokenizer, {})
    keyword = inspect.Parameter.KEYWORD_ONLY
    arguments = {
        argument.name: argument.replace(kind=keyword)
        for argument in inspect.signature(theirs).parameters.values()
        if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
    }
    takes_total = "total_steps" in arguments
    arguments |= {key: inspect.Parameter(key, keyword, annotation=hint) for key, hint in own.items()}
    if kind == "schedule":
        arguments["total_steps"] = inspect.Parameter("total_steps", keyword, default=_WHOLE_RUN, annotation=int)

    def construct(self: Any, **keys: Any) -> None:
        self.name, self.theirs, self.keys, self.takes_total = name, theirs, keys, takes_total

    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    construct.__signature__ = inspect.Signature([this, *arguments.values()])  # type: ignore[attr-defined]
    construct.__annotations__ = {
        key: argument.annotation
        for key, argument in arguments.items()
        if argument.annotation in (int, float, bool, str)
    }
    return type(name, (base,), {"__init__": construct})


class _Adapted:
    name: str
    theirs: Callable[..., Any]
    keys: dict[str, Any]
    takes_total: bool


class _Tokenizer(_Adapted):
    def load(self) -> Any:
        for key, path in self.keys.items():
            if key.endswith("_file") and path and not Path(path).is_file():
                raise MissingInput(f"{key}: there is no file '{path}'.")
        try:
            tokenizer = self.theirs(**self.keys)
        except Exception as error:
            raise InputError(f"MindFormers' {self.name} could not be loaded: {error}") from None
        # By default it saves a YAML file, which fails for most classes and which transformers cannot read.
        tokenizer.save_pretrained = functools.partial(tokenizer.save_pretrained, save_json=True)
        return tokenizer


class _Schedule(_Adapted):
    def __call__(self, steps: np.ndarray) -> np.ndarray:
        keys = dict(self.keys)
        run_steps, stated = keys.pop("run_steps"), keys.pop("total_steps")
        total = run_steps if stated == _WHOLE_RUN else stated
        keys |= {"total_steps": total} if self.takes_total else {}
        # Some of them go negative past their last step.
        steps = np.clip(steps, 0, max(total, 0))
        request = {"name": self.name, "module": self.theirs.__module__, "keys": keys, "count": int(steps.max()) + 1}
        return _rates(json.dumps(request | {"folders": list(registry.user_folders)}), self.theirs)[steps]


@functools.cache
def _rates(request: str, schedule: Callable[..., Any]) -> np.ndarray:
    """A child process runs it: here, its first operator would choose the device, and a dry run computes only zeros.

    `schedule` is for the cache, since an edited file gives a new class under the same name.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MS_", "RANK_"))}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch) / "answer.json"
        finished = subprocess.run(
            [sys.executable, "-m", f"{__package__}.schedule_worker", str(answer)],
            input=request,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not answer.exists():
            raise MindtrainError(f"lr_schedule: MindFormers could not be run: {finished.stderr.strip()[-500:]}")
        result = json.loads(answer.read_text())
    name = json.loads(request)["name"]
    if isinstance(result, str):
        raise InputError(f"lr_schedule: MindFormers' {name} failed: {result.rstrip('.')}.")
    rates = np.array(result)
    if len(wrong := np.flatnonzero(~np.isfinite(rates))):
        raise InputError(
            f"lr_schedule: MindFormers' {name} gives the rate {rates[wrong[0]]} at step {wrong[0] + 1}. "
            "Some of its schedules need a warm-up."
        )
    return rates
