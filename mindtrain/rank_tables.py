"""The variables that name a rank table. If one is set, MindSpore renumbers a job's ranks by that table."""

RANK_TABLES = ("RANK_TABLE_FILE", "MINDSPORE_HCCL_CONFIG_PATH")
