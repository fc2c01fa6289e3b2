"""Keras's `fit`, on a model with a backbone nested in it. It chooses its backend before imports."""

import os
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras
from common import ARGS, CLASSES, IMAGES, LABELS, WIDTH, log_epoch
from keras import layers

images = keras.Input((32, 32, 3))
x = layers.Conv2D(WIDTH, 3, padding="same")(images)
for _ in range(ARGS.blocks):
    x = x + layers.Conv2D(WIDTH, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
backbone = keras.Model(images, x, name="backbone")
model = keras.Sequential([backbone, layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)])
model.build((None, 32, 32, 3))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

for _ in range(ARGS.epochs):
    start = time.perf_counter()
    batches = ((IMAGES, LABELS) for _ in range(ARGS.steps))
    history = model.fit(batches, steps_per_epoch=ARGS.steps, shuffle=False, verbose=0).history
    log_epoch(history["loss"][0], start)
