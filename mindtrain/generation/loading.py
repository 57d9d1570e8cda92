"""From a prediction's job to a model that is ready to answer. Predictions, evaluations and chats all start here."""

import logging

from mindtrain.generation.decoding import Decoder
from mindtrain.generation.predictor import Predictor
from mindtrain.heartbeat import phase
from mindtrain.parallel.device import start_device
from mindtrain.parallel.host_group import HostGroup
from mindtrain.training.job import Job

logger = logging.getLogger(__name__)


def load_decoder(job: Job) -> Decoder:
    """Start the device, compile, and load the job's weights."""
    with phase("starting the device"):
        rank, chip = start_device(job.recipe, job.layout)
    hosts, predictor = HostGroup(rank, job.layout.ranks), Predictor(job, rank, job.kernels(chip))
    logger.info(f"Compiling for {chip or 'the CPU'}: {job.layout}. Weights: {job.weights.description}.")
    with phase("compiling"):
        state = predictor.compile()
    with phase("loading the weights"):
        hosts.patiently(lambda: state.load_weights(job.weights))
    return Decoder(predictor, hosts)
