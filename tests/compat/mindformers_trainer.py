"""Trains the recipe that it is given with MindFormers' own Trainer. It runs as a script, under the dry run."""

import sys
from pathlib import Path

import mindspore as ms
from mindformers import MindFormerConfig, Trainer, build_context

import mindtrain
from mindtrain import internals

ms.runtime.dispatch_threads_num(2)  # the dry run needs two for a branch on a tensor
mindtrain.register_with_mindformers()


class KeepGraph(ms.Callback):
    def on_train_step_end(self, run_context):
        arguments = run_context.original_args()
        Path(f"step_{arguments.cur_step_num}.mindir").write_bytes(internals.compiled_graph(arguments.train_network))


config = MindFormerConfig(sys.argv[1])
build_context(config)
Trainer(config, callbacks=[KeepGraph()]).train()
