/* One decoding step of a model in Llama's or Qwen3.5's layout, in fp32. cpu_step.py calls it.
 *
 * With few rows, a step's cost is that of reading the weights once. They are read in place, with no adapter merged in.
 * Frozen weights that were published in bf16 are read from a copy without their zeros, at half of the cost.
 * With many rows the cost is the arithmetic, and the inputs are laid out in panels to suit it.
 * In each of the two ways, a row's sums are made in one order, whatever the other rows and the number of threads.
 * Every thread runs `decode_step`'s whole body, and the threads share each loop that is marked `omp for`.
 */

#include "../recurrent/delta_rule.c" /* for `advance` */
#include "vectors.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define TILE_ROWS 4 /* times TILE_COLUMNS sums, with their factors, fill AVX2's 16 registers */
#define TILE_COLUMNS 3
#define PANELS 2 /* of LANES rows each. Times PANEL_COLUMNS sums, they fill the registers too. */
#define PANEL_COLUMNS 6
#define MANY_ROWS (LANES == 16 ? 32 : 13) /* from which panels are used. Wider vectors need more rows to fill them. */
#define BLOCK_ROWS 64 /* whose inputs stay in the cache while the weights stream past */

typedef struct {
    const float *weight; /* (outputs, inputs) */
    const float *bias;   /* or NULL */
    const float *down;   /* (rank, inputs), a LoRA's A */
    const float *up;     /* (outputs, rank), its scaled B */
    Size inputs, outputs, rank;
    const uint16_t *halves; /* the upper half of each weight's bits if all the lower ones are 0, or else NULL */
} Linear;

typedef struct {
    const float *weight; /* or NULL, where the model has no such norm */
    float epsilon;
} Norm;

typedef struct {
    Linear mixed, z, b, a;    /* its inputs: the queries, keys and values; the output's gate; beta's; and the decay's */
    const float *convolution; /* (the outputs of `mixed`, history + 1) */
    const float *log_rate, *bias; /* (heads), of the decay */
    Norm norm;
    Size key_heads, heads, key_size, value_size, history;
} Delta;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Linear query, key, value, output, gate, up, down;
    float scale;
    Delta delta; /* which takes the place of attention, if it has heads */
} Block;

typedef struct {
    const float *stem_keys, *stem_values; /* (key heads, stem, size) */
    const float *rest_keys, *rest_values; /* (prompts, key heads, rest, size) */
    float *own_keys, *own_values;         /* (rows, key heads, own, size) */
    float *window;                        /* (rows, channels, history): the last inputs of a convolution */
    float *state;                         /* (rows, heads, key size, value size) */
} Cache;

typedef struct {
    Size rows, head_size, rotated, stem, rest, own;
    const Size *column; /* where each row writes in `own` */
    const Size *prompt, *prompt_length;
    const float *cos, *sin; /* (rows, rotated), for the first numbers of each head */
    float *hidden, *logits;
    float *normed, *narrow, *queries, *keys, *values, *attended, *gate, *up, *scores; /* room to work in */
    float *panels, *narrow_panels; /* a layer's inputs, and its LoRA's, as (rows / LANES, inputs, LANES) */
} Step;

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

INLINE float total(Vector vector) {
    typedef float Four __attribute__((vector_size(16)));
    union { Vector whole; Four parts[LANES / 4]; } split = {vector};
    Four sum = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Read a vector of weights, each of 4 bytes or of its upper 2. */
INLINE Vector weights_at(const void *w, Size index, int bytes) {
    if (bytes == 4) return *(const Vector *)((const float *)w + index);
    const void *halves = (const uint16_t *)w + index;
#if LANES == 16
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(halves)), 16);
#elif defined(__AVX2__)
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(halves)), 16);
#else
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));
    typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
    return (Vector)(__builtin_convertvector(*(const Halves *)halves, Words) << 16);
#endif
}

/* Add the products of a tile's rows of x and w. Past an edge, the last row is used again. */
INLINE void add_products(Vector sums[TILE_ROWS][TILE_COLUMNS], const float *x, Size rows, const void *w, int bytes,
                         Size columns, Size length, Size ahead) {
    for (Size k = 0; k < length; k += LANES) {
        for (int line = 0; line < 2 * LANES * bytes; line += 64)
            __builtin_prefetch((const char *)w + (ahead + 2 * k) * bytes + line, 0, 2);
        Vector weights[TILE_COLUMNS];
        for (int j = 0; j < TILE_COLUMNS; j++) weights[j] = weights_at(w, smaller(j, columns - 1) * length + k, bytes);
        for (int i = 0; i < TILE_ROWS; i++) {
            Vector input = *(const Vector *)(x + smaller(i, rows - 1) * length + k);
#ifdef __AVX__
            __asm__("" : "+v"(input)); /* load it once, and not again for each column */
#endif
            for (int j = 0; j < TILE_COLUMNS; j++) sums[i][j] += input * weights[j];
        }
    }
}

/* Compute the tile of a layer's output that starts at a row and a column. `y` has `stride` numbers in each row. */
static void tile(const Linear *layer, const float *x, const float *narrow, Size rows, Size row, Size column, float *y,
                 Size stride, int accumulate) {
    Size inputs = layer->inputs, rank = layer->rank;
    Size height = smaller(TILE_ROWS, rows - row), width = smaller(TILE_COLUMNS, layer->outputs - column);
    /* Fetch the weights of the tile after next. Two tiles of rows take half of them each. */
    Size ahead = 2 * TILE_COLUMNS * inputs + (row / TILE_ROWS % 2) * TILE_COLUMNS * inputs / 2;
    Vector sums[TILE_ROWS][TILE_COLUMNS] = {0};
    x += row * inputs;
    if (layer->halves) add_products(sums, x, height, layer->halves + column * inputs, 2, width, inputs, ahead);
    else add_products(sums, x, height, layer->weight + column * inputs, 4, width, inputs, ahead);
    if (rank) add_products(sums, narrow + row * rank, height, layer->up + column * rank, 4, width, rank, 8 * rank);
    float totals[TILE_ROWS][TILE_COLUMNS];
    for (int i = 0; i < TILE_ROWS; i++)
        for (int j = 0; j < TILE_COLUMNS; j++) totals[i][j] = total(sums[i][j]);
    for (Size i = 0; i < height; i++)
        for (Size j = 0; j < width; j++) {
            float *cell = y + (row + i) * stride + column + j;
            *cell = totals[i][j] + (layer->bias ? layer->bias[column + j] : 0) + (accumulate ? *cell : 0);
        }
}

/* Lay rows out so that one vector holds the same input of LANES rows. Past the edge, the last row is used again. */
static void make_panels(const float *restrict x, float *restrict panels, Size rows, Size length) {
#pragma omp for schedule(static) collapse(2)
    for (Size first = 0; first < rows; first += LANES)
        for (Size start = 0; start < length; start += LANES)
            for (Size lane = 0; lane < LANES; lane++)
                for (Size k = start; k < start + LANES; k++)
                    panels[first * length + k * LANES + lane] = x[smaller(first + lane, rows - 1) * length + k];
}

/* Add the products of `count` panels and some rows of w. For each input, fetch `pace` more numbers from `ahead`. */
INLINE void add_panel_products(Vector sums[PANEL_COLUMNS][PANELS], const float *panels, int count, const float *w,
                               Size columns, Size length, const float *ahead, Size pace) {
    for (Size k = 0; k < length; k++) {
        __builtin_prefetch(ahead + k * pace, 0, 2);
        Vector inputs[PANELS];
        for (int i = 0; i < count; i++) inputs[i] = *(const Vector *)(panels + (i * length + k) * LANES);
        for (int j = 0; j < PANEL_COLUMNS; j++) {
            float weight = w[smaller(j, columns - 1) * length + k];
            for (int i = 0; i < count; i++) sums[j][i] += inputs[i] * weight;
        }
    }
}

/* Compute a tile of `count` panels. Each lane is one row's whole sum, so nothing is left to add up across lanes. */
INLINE void panel_tile(const Linear *layer, const Step *step, int count, Size row, Size column, float *y,
                       int accumulate) {
    Size inputs = layer->inputs, rank = layer->rank, width = smaller(PANEL_COLUMNS, layer->outputs - column);
    /* The tiles of a block of rows share the fetching of the next columns' weights. */
    Size tiles = (smaller(BLOCK_ROWS, step->rows - row / BLOCK_ROWS * BLOCK_ROWS) - 1) / (PANELS * LANES) + 1;
    Size pace = (PANEL_COLUMNS - 1) / tiles + 1, turn = row % BLOCK_ROWS / (PANELS * LANES);
    const float *weight = layer->weight + column * inputs, *ahead = weight + (PANEL_COLUMNS + turn * pace) * inputs;
    Vector sums[PANEL_COLUMNS][PANELS] = {0};
    add_panel_products(sums, step->panels + row * inputs, count, weight, width, inputs, ahead, pace);
    if (rank) {
        const float *up = layer->up + column * rank;
        ahead = up + PANEL_COLUMNS * rank;
        add_panel_products(sums, step->narrow_panels + row * rank, count, up, width, rank, ahead, PANEL_COLUMNS);
    }
    float totals[PANEL_COLUMNS][PANELS * LANES];
    for (int j = 0; j < PANEL_COLUMNS; j++) {
        float bias = layer->bias && j < width ? layer->bias[column + j] : 0;
        for (int i = 0; i < count; i++) *(Vector *)(totals[j] + i * LANES) = sums[j][i] + bias;
    }
    for (Size i = 0; i < smaller(count * LANES, step->rows - row); i++) {
        float *cells = y + (row + i) * layer->outputs + column;
        for (Size j = 0; j < width; j++) cells[j] = totals[j][i] + (accumulate ? cells[j] : 0);
    }
}

static void multiply_panels(const Linear *layer, const Step *step, float *y, int accumulate) {
    for (Size first = 0; first < step->rows; first += BLOCK_ROWS) {
#pragma omp for schedule(static)
        for (Size column = 0; column < layer->outputs; column += PANEL_COLUMNS)
            for (Size row = first; row < smaller(first + BLOCK_ROWS, step->rows); row += PANELS * LANES)
                if (step->rows - row > LANES) panel_tile(layer, step, PANELS, row, column, y, accumulate);
                else panel_tile(layer, step, 1, row, column, y, accumulate);
    }
}

static void multiply_rows(const Linear *layer, const Step *step, const float *x, float *y, int accumulate) {
    for (Size first = 0; first < step->rows; first += BLOCK_ROWS) {
#pragma omp for schedule(static)
        for (Size column = 0; column < layer->outputs; column += TILE_COLUMNS)
            for (Size row = first; row < smaller(first + BLOCK_ROWS, step->rows); row += TILE_ROWS)
                tile(layer, x, step->narrow, step->rows, row, column, y, layer->outputs, accumulate);
    }
}

/* y = W x + B A x + bias, or that added to y. */
static void linear(const Linear *layer, const Step *step, const float *x, float *y, int accumulate) {
    Linear down = {.weight = layer->down, .inputs = layer->inputs, .outputs = layer->rank};
    if (step->rows < MANY_ROWS || !step->panels) {
        if (layer->rank) multiply_rows(&down, step, x, step->narrow, 0);
        multiply_rows(layer, step, x, y, accumulate);
        return;
    }
    make_panels(x, step->panels, step->rows, layer->inputs);
    if (layer->rank) {
        multiply_panels(&down, step, step->narrow, 0);
        make_panels(step->narrow, step->narrow_panels, step->rows, layer->rank);
    }
    multiply_panels(layer, step, y, accumulate);
}

static void normalise(const Norm *norm, const float *x, float *y, Size length) {
    Vector squares = {0};
    for (Size k = 0; k < length; k += LANES) squares += *(const Vector *)(x + k) * *(const Vector *)(x + k);
    float scale = 1 / sqrtf(total(squares) / length + norm->epsilon);
    for (Size k = 0; k < length; k++) y[k] = x[k] * scale * norm->weight[k];
}

static void normalise_rows(const Norm *norm, const Step *step, Size width) {
#pragma omp for schedule(static)
    for (Size row = 0; row < step->rows; row++)
        normalise(norm, step->hidden + row * width, step->normed + row * width, width);
}

/* Normalise one head's query or key, if the model does, then turn it by its row's position, and scale it. */
static void rotate(float *x, const Norm *norm, const Step *step, Size row, float scale) {
    Size size = step->head_size, half = step->rotated / 2;
    const float *cos = step->cos + row * step->rotated, *sin = step->sin + row * step->rotated;
    if (norm->weight) normalise(norm, x, x, size);
    for (Size k = 0; k < half; k++) {
        float first = x[k], second = x[half + k];
        x[k] = (first * cos[k] - second * sin[k]) * scale;
        x[half + k] = (second * cos[half + k] + first * sin[half + k]) * scale;
    }
    for (Size k = step->rotated; k < size; k++) x[k] *= scale;
}

/* Turn scores into exp(score - the largest), and return their sum. */
static float exponentiate(float *scores, Size count) {
    float largest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : largest)
    for (Size key = 0; key < count; key++) largest = scores[key] > largest ? scores[key] : largest;
#pragma omp simd reduction(+ : sum)
    for (Size key = 0; key < count; key++) {
        scores[key] = exponential(scores[key] - largest);
        sum += scores[key];
    }
    return sum;
}

static void add_weighted(float *restrict output, const float *weights, const float *values, Size count, Size size) {
    Size key = 0;
    for (; key + 4 <= count; key += 4)
        for (Size k = 0; k < size; k += LANES) {
            Vector sum = {0};
            for (Size i = key; i < key + 4; i++) sum += weights[i] * *(const Vector *)(values + i * size + k);
            *(Vector *)(output + k) += sum;
        }
    for (; key < count; key++)
        for (Size k = 0; k < size; k++) output[k] += weights[key] * values[key * size + k];
}

/* Whether each head's query is followed by a gate for its output. */
static int is_gated(const Block *block) { return block->query.outputs == 2 * block->output.inputs; }

/* Store one row's new key and value for one head, and let that head's queries attend to the three parts. */
static void attend(const Block *block, const Cache *cache, const Step *step, Size row, Size head) {
    Size size = step->head_size, heads = block->key.outputs / size, group = block->output.inputs / block->key.outputs;
    Size slot = row * heads + head;
    float *queries = step->queries + slot * group * size, *attended = step->attended + slot * group * size;
    const float *gated = is_gated(block) ? step->gate + slot * group * 2 * size : NULL;
    for (Size query = 0; query < group; query++) {
        if (gated) memcpy(queries + query * size, gated + 2 * query * size, size * sizeof(float));
        rotate(queries + query * size, &block->query_norm, step, row, block->scale);
    }
    rotate(step->keys + slot * size, &block->key_norm, step, row, 1);

    Size stem = head * step->stem * size;
    Size rest = (step->prompt[row] * heads + head) * step->rest * size;
    Size own = slot * step->own * size, column = step->column[row];
    memcpy(cache->own_keys + own + column * size, step->keys + slot * size, size * sizeof(float));
    memcpy(cache->own_values + own + column * size, step->values + slot * size, size * sizeof(float));
    const float *keys[] = {cache->stem_keys + stem, cache->rest_keys + rest, cache->own_keys + own};
    const float *values[] = {cache->stem_values + stem, cache->rest_values + rest, cache->own_values + own};
    Size length = step->prompt_length[row] + column + 1;
    Size starts[] = {0, step->stem, step->prompt_length[row], length};

    float *scores = step->scores + omp_get_thread_num() * group * (step->stem + step->rest + step->own);
    for (int part = 0; part < 3; part++) {
        Linear by_keys = {.weight = keys[part], .inputs = size, .outputs = starts[part + 1] - starts[part]};
        for (Size key = 0; key < by_keys.outputs; key += TILE_COLUMNS)
            for (Size query = 0; query < group; query += TILE_ROWS)
                tile(&by_keys, queries, NULL, group, query, key, scores + starts[part], length, 0);
    }
    memset(attended, 0, group * size * sizeof(float));
    for (Size query = 0; query < group; query++) {
        float *weights = scores + query * length, *output = attended + query * size;
        float sum = exponentiate(weights, length);
        for (int part = 0; part < 3; part++)
            add_weighted(output, weights + starts[part], values[part], starts[part + 1] - starts[part], size);
        for (Size k = 0; k < size; k++) output[k] /= sum;
        for (Size k = 0; gated && k < size; k++) output[k] *= sigmoid(gated[(2 * query + 1) * size + k]);
    }
}

static void attention(const Block *block, const Cache *cache, const Step *step) {
    normalise_rows(&block->attention_norm, step, block->query.inputs);
    linear(&block->query, step, step->normed, is_gated(block) ? step->gate : step->queries, 0);
    linear(&block->key, step, step->normed, step->keys, 0);
    linear(&block->value, step, step->normed, step->values, 0);
#pragma omp for schedule(static) collapse(2)
    for (Size head = 0; head < block->key.outputs / step->head_size; head++)
        for (Size row = 0; row < step->rows; row++) attend(block, cache, step, row, head);
    linear(&block->output, step, step->attended, step->hidden, 1);
}

/* Convolve one row's channels with their last inputs, in place, and keep the new ones in the window. */
static void convolve(const Delta *delta, float *restrict x, float *restrict window) {
    Size history = delta->history;
    for (Size channel = 0; channel < delta->mixed.outputs; channel++) {
        const float *weight = delta->convolution + channel * (history + 1);
        float *past = window + channel * history, sum = weight[history] * x[channel];
        for (Size k = 0; k < history; k++) {
            sum += weight[k] * past[k];
            past[k] = k + 1 < history ? past[k + 1] : x[channel];
        }
        x[channel] = sum;
    }
#pragma omp simd
    for (Size channel = 0; channel < delta->mixed.outputs; channel++) x[channel] *= sigmoid(x[channel]);
}

/* Scale a query or a key to a length. */
static void set_length(const float *x, float *y, Size size, float length) {
    float squares = 1e-6f;
#pragma omp simd reduction(+ : squares)
    for (Size k = 0; k < size; k++) squares += x[k] * x[k];
    for (Size k = 0; k < size; k++) y[k] = x[k] * (length / sqrtf(squares));
}

/* Move one head's state of one row on by a token, and write its normalised and gated output. */
static void recall(const Delta *delta, const Cache *cache, const Step *step, Size row, Size head) {
    Size key_size = delta->key_size, size = delta->value_size, slot = row * delta->heads + head;
    Size keys = delta->key_heads * key_size, own = head / (delta->heads / delta->key_heads) * key_size;
    float *mixed = step->gate + row * delta->mixed.outputs, *output = step->attended + slot * size;
    float query[key_size], key[key_size], error[size];
    set_length(mixed + own, query, key_size, 1 / sqrtf(key_size));
    set_length(mixed + keys + own, key, key_size, 1);
    float time = step->values[slot] + delta->bias[head], beta = sigmoid(step->keys[slot]);
    float g = -expf(delta->log_rate[head]) * (time > 20 ? time : log1pf(expf(time)));

    Shape shape = {1, 1, 1, key_size, size};
    Tensors token = {query, key, mixed + 2 * keys + head * size, &g, &beta};
    float *state = cache->state + slot * key_size * size, *z = step->up + slot * size;
    advance(&shape, &token, 0, state, state, error, output);
    normalise(&delta->norm, output, output, size);
#pragma omp simd
    for (Size k = 0; k < size; k++) output[k] *= z[k] * sigmoid(z[k]);
}

static void delta_rule(const Block *block, const Cache *cache, const Step *step) {
    const Delta *delta = &block->delta;
    Size channels = delta->mixed.outputs;
    normalise_rows(&block->attention_norm, step, delta->mixed.inputs);
    linear(&delta->mixed, step, step->normed, step->gate, 0);
    linear(&delta->z, step, step->normed, step->up, 0);
    linear(&delta->b, step, step->normed, step->keys, 0);
    linear(&delta->a, step, step->normed, step->values, 0);
#pragma omp for schedule(static)
    for (Size row = 0; row < step->rows; row++)
        convolve(delta, step->gate + row * channels, cache->window + row * channels * delta->history);
#pragma omp for schedule(static) collapse(2)
    for (Size row = 0; row < step->rows; row++)
        for (Size head = 0; head < delta->heads; head++) recall(delta, cache, step, row, head);
    linear(&block->output, step, step->attended, step->hidden, 1);
}

static void mlp(const Block *block, const Step *step) {
    Size width = block->gate.outputs;
    normalise_rows(&block->mlp_norm, step, block->gate.inputs);
    linear(&block->gate, step, step->normed, step->gate, 0);
    linear(&block->up, step, step->normed, step->up, 0);
#pragma omp for schedule(static)
    for (Size row = 0; row < step->rows; row++) {
        float *gate = step->gate + row * width, *up = step->up + row * width;
#pragma omp simd
        for (Size k = 0; k < width; k++) gate[k] = gate[k] / (1 + exponential(-gate[k])) * up[k];
    }
    linear(&block->down, step, step->gate, step->hidden, 1);
}

void decode_step(const Block *blocks, const Cache *caches, Size depth, const Norm *norm, const Linear *head,
                 const Step *step, int threads) {
#pragma omp parallel num_threads(threads)
    {
        for (Size index = 0; index < depth; index++) {
            if (blocks[index].delta.heads) delta_rule(blocks + index, caches + index, step);
            else attention(blocks + index, caches + index, step);
            mlp(blocks + index, step);
        }
        normalise_rows(norm, step, head->inputs);
        linear(head, step, step->normed, step->logits, 0);
    }
}

/* One product alone, for a model of any other layout. */
void product(const Linear *layer, const float *x, float *y, int rows, int threads) {
    Step step = {.rows = rows};
    size_t bytes = (rows + LANES) * layer->inputs * sizeof(float);
    if (rows >= MANY_ROWS) step.panels = aligned_alloc(LINE * sizeof(float), bytes);
#pragma omp parallel num_threads(threads)
    linear(layer, &step, x, y, 0);
    free(step.panels);
}

/* Copy the upper half of each weight's bits. Returns whether that is all of them. */
int halve(const uint32_t *restrict weights, uint16_t *restrict halves, Size count, int threads) {
    uint32_t lower = 0;
    if (weights[0] & 0xFFFF) return 0;
#pragma omp parallel for simd num_threads(threads) schedule(static) reduction(| : lower)
    for (Size index = 0; index < count; index++) {
        halves[index] = weights[index] >> 16;
        lower |= weights[index] & 0xFFFF;
    }
    return !lower;
}

/* (rows, columns) -> (columns, rows), in blocks that stay in the cache. Rows are a multiple of LINE. */
void transpose(const float *restrict from, float *restrict to, Size rows, Size columns, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (Size left = 0; left < columns; left += 4 * LINE)
        for (Size top = 0; top < rows; top += LINE)
            for (Size column = left; column < smaller(left + 4 * LINE, columns); column++)
                for (Size row = top; row < top + LINE; row++) to[column * rows + row] = from[row * columns + column];
}
