"""Runs the micro-batches of a step in turns, so that each weight is fetched once for all of them.

Each micro-batch is a *call* of the user's function, on a thread of its own. The calls of a *group*
take *turns*: one runs a *stage* (a few layers), and then the next runs the same stage.

    planning    `interleave`: which calls go together, and when they must not
    group       what happens as one group's calls switch
    turns       the threads, of which one runs at a time
    graphs      what a backward pass will do
    state       notices changes to the model, which other calls must not see
    generators  each call's own random numbers
    stages      finds the layers
"""
