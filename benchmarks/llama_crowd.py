"""The seconds that llama.cpp's library takes for a crowd of prompts, batched as by its server but without HTTP.

python llama_crowd.py GGUF THREADS CLIENTS PROMPT_TOKENS NEW_TOKENS
"""

import random
import sys
import time

import llama_cpp as llama
import numpy as np


def main(path, threads, clients, length, count):
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings, size = (
        llama.llama_context_default_params(),
        llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
    )
    settings.n_ctx, settings.n_batch, settings.n_seq_max = clients * (length + count), clients * length, clients
    settings.n_threads = settings.n_threads_batch = threads
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(clients * length, 0, 1)

    def step(rows, first):
        """Each row's greedy token after its new ones."""
        entries = [(token, place, client) for client, row in enumerate(rows) for place, token in enumerate(row, first)]
        batch.n_tokens, width = len(entries), len(rows[0])
        for index, (token, place, client) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.seq_id[index][0] = token, place, client
            batch.n_seq_id[index], batch.logits[index] = 1, (index + 1) % width == 0
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode the batch")
        logits = (llama.llama_get_logits_ith(context, index) for index in range(width - 1, len(entries), width))
        return [[int(np.ctypeslib.as_array(row, (size,)).argmax())] for row in logits]

    step([[100] * 8], 0)
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    start = time.perf_counter()
    rows = step([random.choices(range(100, 5000), k=length) for _ in range(clients)], 0)
    for place in range(length, length + count - 1):
        rows = step(rows, place)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
