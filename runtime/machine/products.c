/* Matrix products in fp32 on x86, after Goto and van de Geijn (2008). products.py calls `multiply`.
 *
 * A tile of the result is summed in registers. Its right factor is a narrow panel, which is copied so that it stays in
 * the first cache while the left factor's rows go past. The next panel is fetched meanwhile, so a weight matrix is read
 * from memory at no cost even for few rows. Each sum is made in one order, whatever the number of threads.
 */

#include <immintrin.h>

#include "vectors.h"

#define TILE_ROWS 6
#define TILE_VECTORS (LANES / 4) /* times TILE_ROWS sums, with their factors, fill the registers */
#define PANEL (TILE_VECTORS * LANES)
#define DEPTH (LANES == 8 ? 288 : 128) /* of a panel */
#define BLOCK_ROWS 240                 /* of the left factor, which stay in the second cache */
/* A loop that is written out in full, so that the arrays which it indexes become registers. */
#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

typedef struct {
    float *at;
    Size row, column; /* strides */
} Matrix;

INLINE Size parts(Size whole, Size part) { return (whole + part - 1) / part; }

/* The part of a matrix from a row and a column onwards. */
INLINE Matrix from(Matrix matrix, Size row, Size column) {
    if (matrix.at) matrix.at += row * matrix.row + column * matrix.column;
    return matrix;
}

/* Turn 8 rows of 4 numbers into 4 rows of a panel. */
INLINE void transpose_into(const float *source, Size stride, float *panel) {
    __m256 rows[4];
    EACH(i, 4) rows[i] = _mm256_loadu2_m128(source + (i + 4) * stride, source + i * stride);
    __m256 low = _mm256_unpacklo_ps(rows[0], rows[1]), next_low = _mm256_unpacklo_ps(rows[2], rows[3]);
    __m256 high = _mm256_unpackhi_ps(rows[0], rows[1]), next_high = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(panel, _mm256_shuffle_ps(low, next_low, 0x44));
    _mm256_storeu_ps(panel + PANEL, _mm256_shuffle_ps(low, next_low, 0xEE));
    _mm256_storeu_ps(panel + 2 * PANEL, _mm256_shuffle_ps(high, next_high, 0x44));
    _mm256_storeu_ps(panel + 3 * PANEL, _mm256_shuffle_ps(high, next_high, 0xEE));
}

/* Copy a matrix's corner into a panel, (depth, PANEL), with zeros past its width. */
static void make_panel(Matrix right, Size depth, Size width, float *restrict panel) {
    Size done = 0;
    if (width == PANEL && right.column == 1) {
        for (; done < depth; done++)
            EACH(j, TILE_VECTORS) ((Vector *)(panel + done * PANEL))[j] = ((Vector *)from(right, done, 0).at)[j];
    } else if (width == PANEL && right.row == 1) {
        done = depth / 4 * 4;
        for (Size j = 0; j < PANEL; j += 8)
            for (Size k = 0; k < done; k += 4)
                transpose_into(from(right, k, j).at, right.column, panel + k * PANEL + j);
    }
    memset(panel + done * PANEL, 0, (depth - done) * PANEL * sizeof(float));
    for (Size k = done; k < depth; k++)
        for (Size j = 0; j < width; j++) panel[k * PANEL + j] = *from(right, k, j).at;
}

/* Ask for the cache lines from `first` to `last`, of those that a panel will be made from. */
INLINE void fetch(Matrix right, Size first, Size last) {
    for (size_t line = first; line < (size_t)last; line++) {
        size_t across = right.column == 1 ? line % (PANEL / LINE) * LINE : line % PANEL;
        size_t down = right.column == 1 ? line / (PANEL / LINE) : line / PANEL * LINE;
        __builtin_prefetch(from(right, down, across).at, 0, 2);
    }
}

/* Copy whole tiles of a transposed left factor, so that each tile's numbers lie together: (tiles, depth, TILE_ROWS). */
static void make_tiles(Matrix left, Size rows, Size depth, float *restrict tiles) {
    for (Size top = 0; top < depth; top += 8)
        for (Size row = 0; row < rows; row += TILE_ROWS)
            for (Size k = top; k < smaller(top + 8, depth); k++)
                memcpy(tiles + row * depth + k * TILE_ROWS, from(left, row, k).at, TILE_ROWS * sizeof(float));
}

/* result = start + left @ panel, for one tile. Past the lower edge, the last row is used again. */
static __attribute__((noinline)) void multiply_tile(Matrix result, Matrix start, Matrix left, const float *panel,
                                                    Size height, Size width, Size depth) {
    const float *rows[TILE_ROWS];
    Vector sums[TILE_ROWS][TILE_VECTORS];
    EACH(i, TILE_ROWS) {
        rows[i] = left.at + smaller(i, height - 1) * left.row;
        EACH(j, PANEL / LINE) __builtin_prefetch(result.at + i * result.row + j * LINE, 1);
        EACH(j, TILE_VECTORS) sums[i][j] = (Vector){0};
    }
#pragma GCC unroll 4
    for (Size k = 0; k < depth; k++) {
        Vector factors[TILE_VECTORS];
        EACH(j, TILE_VECTORS) factors[j] = ((const Vector *)(panel + k * PANEL))[j];
        EACH(i, TILE_ROWS) EACH(j, TILE_VECTORS) sums[i][j] += rows[i][k * left.column] * factors[j];
    }
    float totals[TILE_ROWS][PANEL];
    EACH(i, TILE_ROWS) EACH(j, TILE_VECTORS) ((Vector *)totals[i])[j] = sums[i][j];
    static const float zeros[PANEL];
    for (Size i = 0; i < height; i++) {
        float *cells = result.at + i * result.row;
        const float *before = start.at ? start.at + i * start.row : zeros;
        if (width == PANEL)
            EACH(j, TILE_VECTORS) ((Vector *)cells)[j] = ((const Vector *)before)[j] + ((Vector *)totals[i])[j];
        else
            for (Size j = 0; j < width; j++) cells[j] = before[j] + totals[i][j];
    }
}

/* result = start + left @ right on one thread, for at most BLOCK_ROWS rows.
 * The rows of `result` and `start` are contiguous. `start` may be the result itself, or at NULL for zeros. */
static void multiply_block(Matrix result, Matrix start, Matrix left, Matrix right, Size rows, Size columns,
                           Size length) {
    float panel[DEPTH * PANEL] __attribute__((aligned(64))), tiles[BLOCK_ROWS * DEPTH];
    Size step = parts(parts(length, parts(length, DEPTH)), LINE) * LINE;
    Size copied = left.row == 1 && columns > 64 ? rows / TILE_ROWS * TILE_ROWS : 0;
    for (Size k = 0; k < length; k += step, start = result) {
        Size depth = smaller(step, length - k);
        Size lines = depth * PANEL / LINE, share = parts(lines, parts(rows, TILE_ROWS));
        make_tiles(from(left, 0, k), copied, depth, tiles);
        for (Size column = 0; column < columns; column += PANEL) {
            Size width = smaller(PANEL, columns - column);
            make_panel(from(right, k, column), depth, width, panel);
            Matrix next = column + PANEL < columns ? from(right, k, column + PANEL) : from(right, k + step, 0);
            for (Size row = 0, line = 0; row < rows; row += TILE_ROWS, line += share) {
                fetch(next, line, smaller(line + share, lines));
                Matrix tile = row < copied ? (Matrix){tiles + row * depth, 1, TILE_ROWS} : from(left, row, k);
                Size height = smaller(TILE_ROWS, rows - row);
                multiply_tile(from(result, row, column), from(start, row, column), tile, panel, height, width, depth);
            }
        }
    }
}

typedef struct {
    Matrix result, start, left, right;
    Size rows, columns, length; /* none of them 0 */
} Product;

/* result = start + left @ right. Each thread takes an equal run of the panels of all blocks of rows. */
void multiply(const Product *product, int threads) {
    Size rows = product->rows, columns = product->columns;
    Size panels = parts(columns, PANEL), blocks = parts(rows, BLOCK_ROWS);
    if (panels < 2 * threads) blocks = parts(blocks, threads) * threads;
    Size height = parts(parts(rows, blocks), TILE_ROWS) * TILE_ROWS, all = parts(rows, height) * panels;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (Size share = 0; share < threads; share++)
        for (Size next = all * share / threads, end = all * (share + 1) / threads; next < end;) {
            Size row = next / panels * height, column = next % panels * PANEL;
            Size count = smaller(end - next, panels - next % panels);
            multiply_block(from(product->result, row, column), from(product->start, row, column),
                           from(product->left, row, 0), from(product->right, 0, column), smaller(height, rows - row),
                           smaller(count * PANEL, columns - column), product->length);
            next += count;
        }
}
