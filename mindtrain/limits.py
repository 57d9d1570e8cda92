"""The largest inputs that are read. Each is far above real use; past one, the input is refused in bounded memory."""

RECIPE_BYTES = 2**20
RECIPE_DEPTH = 32
RECIPE_VALUES = 100_000
"""In one file, with every alias expanded."""
RECIPE_FILES = 100
"""A recipe and its `base_config` files, each counted as often as it is named."""

SEQ_LENGTH = 2**24
LAYERS = 1024
VOCABULARY = 2**24
WIDTH = 2**20
PARTS_OF_A_LAYER = 2**14
"""Heads, experts, the tiles of an image, or the pixels along one."""
RANKS = 2**18
MICRO_BATCHES = 2**14
BATCH_ROWS = 2**22
BATCH_TOKENS = 2**32
STEPS = 10**7
"""The step holds the learning rate of each as a table."""
EPOCH_ROWS = 2**40
PASSES = 10**6
"""Over one member of a mix, in one epoch."""

RECORD_CHARACTERS = 2**24
TURNS = 10_000
WORKBOOK_BYTES = 2**30
"""Unpacked. A sheet is held in memory."""
WORKBOOK_COMPRESSION = 200
"""Unpacked bytes for each byte of the file. Real workbooks have about 10."""

IMAGE_BYTES = 2**28
IMAGE_PIXELS = 80_000_000
IMAGE_SIDE = 65_535
"""JPEG's own limit. Resizing takes memory for each pixel of a side, however thin the image is."""
LORA_RANK = 4096
