"""The recipe that `mindtrain finetune` writes: a look at the data, the choices that follow, and a layout that fits."""
