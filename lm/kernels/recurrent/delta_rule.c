/* The gated delta rule (Yang et al. 2024) and its gradient, token by token, in fp32. delta_rule.py calls it.
 *
 * For each token, a head's state S (key size, value size) decays, corrects what it recalls for the key, and is read:
 *     S = exp(g) S;  change = beta (value - S^T key);  S += key change^T;  output = S^T query
 * A state stays in a core's cache, so on a CPU this beats the form in chunks that suits a GPU.
 * One thread takes one head of one row, so no result depends on the number of threads.
 */

#include "vectors.h"

#define SPAN 16 /* tokens between the states that the backward pass keeps. It computes those within again. */

typedef struct {
    Size rows, length, heads, key_size, value_size;
} Shape;

typedef struct {
    float *query, *key, *value, *g, *beta, *output; /* (rows, length, heads), and then any size */
    float *first, *last;                            /* the states, (rows, heads, key size, value size) */
} Tensors;

/* Where the numbers of a token are, in a task, which is one head of one row. */
static Size place_of(const Shape *shape, Size task, Size token) {
    return (task / shape->heads * shape->length + token) * shape->heads + task % shape->heads;
}

/* Compute the state after a token, which may overwrite that before. `error` becomes the value less what was recalled. */
static void advance(const Shape *shape, const Tensors *x, Size place, const float *before, float *after,
                    float *restrict error, float *restrict output) {
    Size size = shape->value_size;
    const float *query = x->query + place * shape->key_size, *key = x->key + place * shape->key_size;
    float decay = expf(x->g[place]), beta = x->beta[place];
    memcpy(error, x->value + place * size, size * sizeof(float));
    memset(output, 0, size * sizeof(float));
    for (Size i = 0; i < shape->key_size; i++) {
        float factor = decay * key[i];
#pragma omp simd
        for (Size j = 0; j < size; j++) error[j] -= factor * before[i * size + j];
    }
    for (Size i = 0; i < shape->key_size; i++) {
        float written = beta * key[i], read = query[i];
#pragma omp simd
        for (Size j = 0; j < size; j++) {
            float cell = decay * before[i * size + j] + written * error[j];
            after[i * size + j] = cell;
            output[j] += read * cell;
        }
    }
}

void forward(const Shape *shape, const Tensors *x, int threads) {
    Size cells = shape->key_size * shape->value_size;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Size task = 0; task < shape->rows * shape->heads; task++) {
        float error[shape->value_size], *state = x->last + task * cells;
        for (Size token = 0; token < shape->length; token++) {
            Size place = place_of(shape, task, token);
            const float *before = token ? state : x->first + task * cells;
            advance(shape, x, place, before, state, error, x->output + place * shape->value_size);
        }
    }
}

/* Write one token's gradients into `d`, and turn `d_state` from that of the state after it into that of the one before. */
static void retreat(const Shape *shape, const Tensors *x, const Tensors *d, Size place, const float *restrict before,
                    const float *restrict after, const float *restrict error, float *restrict d_state) {
    Size size = shape->value_size;
    const float *query = x->query + place * shape->key_size, *key = x->key + place * shape->key_size;
    const float *restrict d_output = d->output + place * size;
    float *d_query = d->query + place * shape->key_size, *d_key = d->key + place * shape->key_size;
    float *restrict d_value = d->value + place * size;
    float decay = expf(x->g[place]), beta = x->beta[place];

    float d_change[size];
    memset(d_change, 0, sizeof d_change);
    for (Size i = 0; i < shape->key_size; i++) {
        float read = query[i], written = key[i], for_query = 0;
#pragma omp simd reduction(+ : for_query)
        for (Size j = 0; j < size; j++) {
            d_state[i * size + j] += read * d_output[j];
            d_change[j] += written * d_state[i * size + j];
            for_query += after[i * size + j] * d_output[j];
        }
        d_query[i] = for_query;
    }
    float d_beta = 0, d_decay[size];
    for (Size j = 0; j < size; j++) {
        d_value[j] = beta * d_change[j];
        d_beta += d_change[j] * error[j];
        d_decay[j] = 0;
    }
    for (Size i = 0; i < shape->key_size; i++) {
        float recalled = key[i], for_key = 0;
#pragma omp simd reduction(+ : for_key)
        for (Size j = 0; j < size; j++) {
            float decayed = decay * before[i * size + j];
            float d_decayed = d_state[i * size + j] - recalled * d_value[j];
            for_key += d_state[i * size + j] * beta * error[j] - decayed * d_value[j];
            d_decay[j] += d_decayed * decayed;
            d_state[i * size + j] = decay * d_decayed;
        }
        d_key[i] = for_key;
    }
    d->beta[place] = d_beta;
    d->g[place] = 0;
    for (Size j = 0; j < size; j++) d->g[place] += d_decay[j];
}

/* Fill `d` with the gradients of `x`, given those of `output` and `last`. Returns whether there was the memory to. */
int backward(const Shape *shape, const Tensors *x, const Tensors *d, int threads) {
    Size size = shape->value_size, cells = shape->key_size * size, spans = (shape->length + SPAN - 1) / SPAN;
    int has_memory = 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(& : has_memory)
    for (Size task = 0; task < shape->rows * shape->heads; task++) {
        float *starts = malloc((spans + SPAN + 1) * cells * sizeof(float));
        if (!starts) {
            has_memory = 0;
            continue;
        }
        float *within = starts + spans * cells, *d_state = d->first + task * cells, errors[SPAN][size], unused[size];
        memcpy(within, x->first + task * cells, cells * sizeof(float));
        for (Size token = 0; token <= (spans - 1) * SPAN; token++) {
            if (token % SPAN == 0) memcpy(starts + token / SPAN * cells, within, cells * sizeof(float));
            advance(shape, x, place_of(shape, task, token), within, within, errors[0], unused);
        }
        memcpy(d_state, d->last + task * cells, cells * sizeof(float));
        for (Size first = (spans - 1) * SPAN; first >= 0; first -= SPAN) {
            Size count = shape->length - first < SPAN ? shape->length - first : SPAN;
            memcpy(within, starts + first / SPAN * cells, cells * sizeof(float));
            for (Size step = 0; step < count; step++) {
                float *before = within + step * cells;
                advance(shape, x, place_of(shape, task, first + step), before, before + cells, errors[step], unused);
            }
            for (Size step = count - 1; step >= 0; step--) {
                float *before = within + step * cells;
                retreat(shape, x, d, place_of(shape, task, first + step), before, before + cells, errors[step], d_state);
            }
        }
        free(starts);
    }
    return has_memory;
}
