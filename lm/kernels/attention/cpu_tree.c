/* Tree attention and its gradient in fp32, in the manner of FlashAttention (Dao et al. 2022). cpu_tree.py calls it.
 *
 * A block is a few neighbouring tokens, with a row for each query head that shares one key head. It lists the keys that
 * it may see and goes through them in chunks, so no scores are kept, and other branches of the tree cost nothing.
 */

#include "products.c"

#define ROWS 96  /* in a block. More would waste work on the keys that only its last tokens see. */
#define KEYS 256 /* in a chunk */
#define SCORE_STRIDE (KEYS + LINE) /* rows a power of two apart would share their places in the cache */
#define HIDDEN -3e38f

typedef struct {
    float *query, *output; /* (queries, heads, size) */
    float *key, *value;    /* (length, key heads, size). Their gradients have `shares` such copies, to be added up. */
} Tensors;

typedef struct {
    const Size *place;               /* (queries), in rising order: where in the tree each is */
    const Size *reach, *end, *depth; /* (length), as `Tree` describes them */
    float *log_sums;                 /* (queries, heads): of each row's exponentiated scores */
    Size queries, length, heads, key_heads, size, window, shares;
    double scale;
} Attention;

typedef struct {
    const Attention *of;
    Size head, first, rows; /* its key head, its first token, and that many tokens times `group_of` */
    Size seen_count, *seen; /* the keys that any of its rows may see */
    int32_t key_place[KEYS], key_end[KEYS], key_depth[KEYS]; /* of the current chunk */
    Matrix queries, outputs, for_queries;                    /* (rows, size) */
    Matrix keys, values, for_chunk;                          /* (KEYS, size) */
    Matrix scores, for_scores;                               /* (rows, KEYS) */
} Block;

static const Matrix ZEROS;

INLINE Matrix transposed(Matrix matrix) { return (Matrix){matrix.at, matrix.column, matrix.row}; }
INLINE float *row_of(Matrix matrix, Size row) { return matrix.at + row * matrix.row; }
INLINE Size group_of(const Attention *of) { return of->heads / of->key_heads; }
INLINE Size tokens_in_a_block(const Attention *of) { return group_of(of) < ROWS ? ROWS / group_of(of) : 1; }

/* Where one of a block's rows is, among (queries, heads). */
INLINE Size slot_of(const Block *block, Size row) {
    Size group = group_of(block->of);
    return (block->first + row / group) * block->of->heads + block->head * group + row % group;
}

/* Where a key is, in (length, key heads, size). */
INLINE Size offset_of(const Block *block, Size key) {
    return (block->seen[key] * block->of->key_heads + block->head) * block->of->size;
}

/* Make a thread's room to work in, which is freed by its `seen`. That is NULL if there is no memory. */
static Block new_block(const Attention *of) {
    Size size = of->size, numbers = 3 * (BLOCK_ROWS + KEYS) * size + 2 * BLOCK_ROWS * SCORE_STRIDE;
    Size listed = parts(of->length, LINE) * LINE;
    Block block = {of, .seen = aligned_alloc(64, listed * sizeof(Size) + numbers * sizeof(float))};
    if (!block.seen) return block;
    float *room = (float *)(block.seen + listed);
    Matrix *by_row[] = {&block.queries, &block.outputs, &block.for_queries};
    Matrix *by_key[] = {&block.keys, &block.values, &block.for_chunk};
    for (int i = 0; i < 3; i++, room += (BLOCK_ROWS + KEYS) * size) {
        *by_row[i] = (Matrix){room, size, 1};
        *by_key[i] = (Matrix){room + BLOCK_ROWS * size, size, 1};
    }
    block.scores = (Matrix){room, SCORE_STRIDE, 1};
    block.for_scores = from(block.scores, BLOCK_ROWS, 0);
    return block;
}

/* Move on to the tokens from `first`: list their keys, and copy their scaled queries. */
static void start_block(Block *block, const Tensors *inputs, Size head, Size first) {
    const Attention *of = block->of;
    Size tokens = smaller(tokens_in_a_block(of), of->queries - first), reach = 0, shallowest = of->length;
    block->head = head;
    block->first = first;
    block->rows = tokens * group_of(of);
    for (const Size *place = of->place + first; place < of->place + first + tokens; place++) {
        reach = of->reach[*place] > reach ? of->reach[*place] : reach;
        shallowest = smaller(shallowest, of->depth[*place]);
    }
    block->seen_count = 0;
    for (Size key = 0; key <= reach; key++)
        if (of->end[key] > of->place[first] && shallowest - of->depth[key] < of->window)
            block->seen[block->seen_count++] = key;
    for (Size row = 0; row < block->rows; row++) {
        float *query = inputs->query + slot_of(block, row) * of->size, *copy = row_of(block->queries, row);
        for (Size k = 0; k < of->size; k++) copy[k] = query[k] * (float)of->scale;
    }
}

/* Copy a chunk's keys and values, and score them. A key that a row does not see gets HIDDEN, and so does padding. */
static void score_chunk(Block *block, const Tensors *inputs, Size start, Size count, Size padded) {
    const Attention *of = block->of;
    for (Size j = 0; j < padded; j++) {
        Size listed = start + smaller(j, count - 1), key = block->seen[listed];
        memcpy(row_of(block->keys, j), inputs->key + offset_of(block, listed), of->size * sizeof(float));
        memcpy(row_of(block->values, j), inputs->value + offset_of(block, listed), of->size * sizeof(float));
        block->key_place[j] = key;
        block->key_end[j] = j < count ? of->end[key] : 0;
        block->key_depth[j] = of->depth[key];
    }
    multiply_block(block->scores, ZEROS, block->queries, transposed(block->keys), block->rows, padded, of->size);
    for (Size row = 0; row < block->rows; row++) {
        int32_t place = of->place[block->first + row / group_of(of)];
        int32_t reach = of->reach[place], outside = of->depth[place] - of->window;
        float *scores = row_of(block->scores, row);
#pragma omp simd
        for (Size j = 0; j < padded; j++) {
            int sees = (block->key_place[j] <= reach) & (place < block->key_end[j]) & (block->key_depth[j] > outside);
            scores[j] = sees ? scores[j] : HIDDEN;
        }
    }
}

INLINE float weight_of(float score, float shift) { return score == HIDDEN ? 0 : exponential(score - shift); }

/* Softmax is taken on the way: when a chunk holds a row's largest score so far, its earlier sums are scaled down. */
static void attend(Block *block, const Tensors *tensors) {
    Size size = block->of->size;
    float largest[BLOCK_ROWS], sums[BLOCK_ROWS] = {0};
    for (Size row = 0; row < block->rows; row++) largest[row] = HIDDEN;
    memset(block->outputs.at, 0, block->rows * size * sizeof(float));
    for (Size start = 0; start < block->seen_count; start += KEYS) {
        Size count = smaller(KEYS, block->seen_count - start), padded = parts(count, PANEL) * PANEL;
        score_chunk(block, tensors, start, count, padded);
        for (Size row = 0; row < block->rows; row++) {
            float *scores = row_of(block->scores, row), *output = row_of(block->outputs, row);
            float top = largest[row], sum = 0;
#pragma omp simd reduction(max : top)
            for (Size j = 0; j < padded; j++) top = scores[j] > top ? scores[j] : top;
#pragma omp simd reduction(+ : sum)
            for (Size j = 0; j < padded; j++) sum += scores[j] = weight_of(scores[j], top);
            float shrink = weight_of(largest[row], top);
            for (Size k = 0; k < size; k++) output[k] *= shrink;
            sums[row] = sums[row] * shrink + sum;
            largest[row] = top;
        }
        multiply_block(block->outputs, block->outputs, block->scores, block->values, block->rows, size, count);
    }
    for (Size row = 0; row < block->rows; row++) {
        Size slot = slot_of(block, row);
        for (Size k = 0; k < size; k++) tensors->output[slot * size + k] = row_of(block->outputs, row)[k] / sums[row];
        block->of->log_sums[slot] = largest[row] + logf(sums[row]);
    }
}

/* Add weights.T @ rows to the gradients of a chunk's keys or values. */
static void add_to_chunk(Block *block, float *total, Matrix weights, Matrix rows, Size start, Size count) {
    Size size = block->of->size;
    for (Size j = 0; j < count; j += BLOCK_ROWS) {
        Matrix result = from(block->for_chunk, j, 0), left = from(transposed(weights), j, 0);
        multiply_block(result, ZEROS, left, rows, smaller(BLOCK_ROWS, count - j), size, block->rows);
    }
    for (Size j = 0; j < count; j++) {
        float *cells = total + offset_of(block, start + j), *part = row_of(block->for_chunk, j);
        for (Size k = 0; k < size; k++) cells[k] += part[k];
    }
}

/* The weights are computed again from `log_sums`. The block's `outputs` hold the gradient of its output. */
static void differentiate(Block *block, const Tensors *tensors, const Tensors *gradients) {
    Size size = block->of->size, rows = block->rows;
    float means[BLOCK_ROWS]; /* of the gradients of a row's weights, under those weights */
    for (Size row = 0; row < rows; row++) {
        float *given = gradients->output + slot_of(block, row) * size, mean = 0;
        float *output = tensors->output + slot_of(block, row) * size;
        memcpy(row_of(block->outputs, row), given, size * sizeof(float));
#pragma omp simd reduction(+ : mean)
        for (Size k = 0; k < size; k++) mean += given[k] * output[k];
        means[row] = mean;
    }
    for (Size start = 0; start < block->seen_count; start += KEYS) {
        Size count = smaller(KEYS, block->seen_count - start), padded = parts(count, PANEL) * PANEL;
        score_chunk(block, tensors, start, count, padded);
        multiply_block(block->for_scores, ZEROS, block->outputs, transposed(block->values), rows, padded, size);
        for (Size row = 0; row < rows; row++) {
            float *scores = row_of(block->scores, row), *for_scores = row_of(block->for_scores, row);
            float log_sum = block->of->log_sums[slot_of(block, row)];
#pragma omp simd
            for (Size j = 0; j < padded; j++) {
                scores[j] = weight_of(scores[j], log_sum);
                for_scores[j] = scores[j] * (for_scores[j] - means[row]);
            }
        }
        Matrix so_far = start ? block->for_queries : ZEROS;
        multiply_block(block->for_queries, so_far, block->for_scores, block->keys, rows, size, count);
        add_to_chunk(block, gradients->key, block->for_scores, block->queries, start, count);
        add_to_chunk(block, gradients->value, block->scores, block->outputs, start, count);
    }
    for (Size row = 0; row < rows; row++) {
        float *for_query = gradients->query + slot_of(block, row) * size, *found = row_of(block->for_queries, row);
        for (Size k = 0; k < size; k++) for_query[k] = found[k] * (float)block->of->scale;
    }
}

/* Compute the output, or else the gradients if they are given. Returns 0 if there was no memory.
 * A key head's blocks are dealt out into shares. One thread takes a share, and adds to that share's own gradients. */
int attention(const Attention *of, const Tensors *tensors, const Tensors *gradients, int threads) {
    Size tokens = tokens_in_a_block(of), copy = of->length * of->key_heads * of->size;
    int had_memory = 1;
#pragma omp parallel num_threads(threads) reduction(& : had_memory)
    {
        Block block = new_block(of);
        had_memory = block.seen != NULL;
#pragma omp for schedule(dynamic) collapse(2)
        for (Size head = 0; head < of->key_heads; head++)
            for (Size share = 0; share < of->shares; share++)
                for (Size first = share * tokens; had_memory && first < of->queries; first += of->shares * tokens) {
                    start_block(&block, tensors, head, first);
                    if (gradients) {
                        Tensors own = *gradients;
                        own.key += share * copy;
                        own.value += share * copy;
                        differentiate(&block, tensors, &own);
                    } else {
                        attend(&block, tensors);
                    }
                }
        free(block.seen);
    }
    return had_memory;
}
