"""The variables that belong in a bug report, and those whose values would spoil a job."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from mindtrain.doctor.findings import Finding
from mindtrain.rank_tables import RANK_TABLES
from mindtrain.time_outs import DEFAULT_SECONDS, JOIN_SECONDS

_TIME_OUTS = DEFAULT_SECONDS | {"MS_TOPO_TIMEOUT": JOIN_SECONDS}
_NO_LIMIT = {"HCCL_EXEC_TIMEOUT": "0", "MS_TOPO_TIMEOUT": "-1"}
_HCCL_CONNECT_RANGE = range(120, 7201)
# Names are listed in full, because a prefix such as MINDTRAIN_ or HF_ would let a credential through.
_SHOWN = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CXX", "TMPDIR", "XDG_CACHE_HOME", "OMP_NUM_THREADS"),
    *("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH", "ASCEND_LAUNCH_BLOCKING"),
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES", "ASCEND_DEVICE_ID", "ASCEND_GLOBAL_LOG_LEVEL"),
    *("HCCL_BUFFSIZE", "HCCL_DETERMINISTIC", "HCCL_IF_IP", "HCCL_SOCKET_IFNAME", "HCCL_OP_EXPANSION_MODE"),
    *("DEVICE_ID", "RANK_ID", "RANK_SIZE", "MS_ROLE", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT"),
    *("GLOG_v", "MS_ALLOC_CONF", "MS_DEV_RUNTIME_CONF", "MS_SIMULATION_LEVEL", "MS_ASCEND_CHECK_OVERFLOW_MODE"),
    *("MS_COMPILER_CACHE_ENABLE", "MS_COMPILER_CACHE_PATH", "MINDTRAIN_HEARTBEAT_SECONDS", "MINDTRAIN_ROW_CACHE_GIB"),
    *("MA_NUM_HOSTS", "MA_NUM_GPUS", "VC_TASK_INDEX", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
    *RANK_TABLES,
    *_TIME_OUTS,
)
_ADDRESSES = ("HF_ENDPOINT", "OBS_ENDPOINT", "S3_ENDPOINT")
_ONLY_NAMED = (
    *("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN", "OBS_CREDENTIALS_FILE"),
    *("MINDTRAIN_JOB_SECRET", "HF_TOKEN", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"),
)


def variables() -> dict[str, str]:
    shown = {name: os.environ[name] for name in _SHOWN if name in os.environ}
    # An address may have a password and no scheme, and would then not be recognised as a URL.
    shown |= {name: os.environ[name].rpartition("@")[2].partition("?")[0] for name in _ADDRESSES if name in os.environ}
    shown |= {name: "(set)" for name in _ONLY_NAMED if os.environ.get(name)}
    return dict(sorted(shown.items()))


def check_environment() -> list[Finding]:
    findings = [*_check_rank_tables(), *_check_time_outs()]
    if os.environ.get("MS_SIMULATION_LEVEL"):
        found = "MS_SIMULATION_LEVEL is set, so MindSpore only pretends to run a job."
        findings.append(Finding("Environment", "error", found, "Run `unset MS_SIMULATION_LEVEL`."))
    if role := os.environ.get("MS_ROLE"):
        found = f"MS_ROLE is {role}, so a run from this shell waits to join a cluster."
        findings.append(Finding("Environment", "warning", found, "Unless msrun started this, run `unset MS_ROLE`."))
    return findings or [Finding("Environment", "ok", "No rank table, and no short time-out.")]


def _check_rank_tables() -> Iterator[Finding]:
    for name in RANK_TABLES:
        if path := os.environ.get(name):
            advice = f"`mindtrain launch` ignores it, but msrun follows it. Unless that is meant, run `unset {name}`."
            yield Finding("Environment", "warning", f"{name} names {path}, {_describe_table(Path(path))}.", advice)


def _describe_table(path: Path) -> str:
    if not os.path.isfile(path):
        return "which is not a file"
    try:
        table = json.loads(path.read_bytes())
        if table.get("status", "completed") != "completed":
            return "whose status is not 'completed'"
        servers = table["server_list"]
        return f"a table of {sum(len(server['device']) for server in servers)} cards on {len(servers)} servers"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return "which cannot be read as a rank table"


def _check_time_outs() -> Iterator[Finding]:
    for name, default in _TIME_OUTS.items():
        if not (value := os.environ.get(name, "").strip()) or value == _NO_LIMIT.get(name):
            continue
        advice = f"Run `unset {name}`, and mindtrain waits {default} s."
        if not value.isdecimal():
            yield Finding("Environment", "error", f"{name} is '{value}', which is not a number of seconds.", advice)
        elif name == "HCCL_CONNECT_TIMEOUT" and int(value) not in _HCCL_CONNECT_RANGE:
            yield Finding("Environment", "warning", f"{name} is {value}, but HCCL takes only 120 to 7200.", advice)
        elif int(value) < default:
            found = f"{name} is {value}, so a rank that is that many seconds late ends the job."
            yield Finding("Environment", "warning", found, advice)
