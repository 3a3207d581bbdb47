// Matrix products after Goto and van de Geijn (2008): the right operand is packed into panels that stay in the
// second cache, and a tile of the result stays in registers. Operands are converted and transposed as they are packed.
//
// The unit along the summed axis is a word: one float32, or with `pairs`, two bf16 that one instruction multiplies.
#pragma once
#include "threads.h"

#ifdef __AVX512BF16__
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers
constexpr long TILE_ROWS = 8;
#else
constexpr long TILE_ROWS = 6;
#endif
constexpr long PANEL = 2 * LANES;                      // columns
constexpr long BAND = PANEL / TILE_ROWS * TILE_ROWS;  // rows of the left operand that are made ready together

constexpr long AHEAD = 8;  // rows, at which packing asks for memory

// It is stored [outer, summed] if `along_rows`, and else [summed, outer].
struct Operand {
    Matrix matrix;
    bool along_rows;

    Operand from(long outer, long summed) const {
        return {along_rows ? matrix.from(outer, summed) : matrix.from(summed, outer), along_rows};
    }
};

// result = scale * product + bias + addend_scale * addend
struct Output {
    Matrix result;
    Matrix addend = {};
    const float* bias = nullptr;
    float scale = 1, addend_scale = 1;
    float* column_sums = nullptr;  // gets those of the right operand, which is a bias's gradient
    long diagonal = 1l << 40;  // where it meets the first row. Whole vectors above it may be left out
};

// [panels, words, PANEL], filled up with zeros.
struct Packed {
    const float* data;
    long words;
    bool pairs;
};

INLINE long words_in(long depth, bool pairs) { return pairs ? (depth + 1) / 2 : depth; }
INLINE long packed_size(long outer, long depth) { return round_up(outer, PANEL) * depth; }

// Neighbouring words of one row.
INLINE Vec words_along(Matrix m, long row, long word, long depth, bool pairs) {
    if (!pairs) return m.load(row, word, depth - word);
    long column = 2 * word, left = depth - column;
    if (m.bf16 && left >= 2 * LANES) return *(Vec*)m.address(row, column);
    Vec words = {};
#ifdef __AVX512BF16__
    words = (Vec)_mm512_cvtne2ps_pbh(m.load(row, column + LANES, left - LANES), m.load(row, column, left));
#endif
    return words;
}

// One word of neighbouring columns.
INLINE Vec words_across(Matrix m, long word, long column, long count, long depth, bool pairs) {
    if (!pairs) return m.load(word, column, count);
    Vec even = m.load(2 * word, column, count), odd = m.load(2 * word + 1, column, 2 * word + 1 < depth ? count : 0);
    if (!m.bf16) even = widened(narrowed(even)), odd = widened(narrowed(odd));
    return (Vec)((Bits)even >> 16 | (Bits)odd);
}

// Calls `body` with the matrix's type and `pairs` as constants, so that no inner loop tests them.
template <typename Body>
INLINE void specialised(Matrix m, bool pairs, const Body& body) {
    if (HAS_PAIRS && pairs) m.bf16 ? body({m.data, m.stride, true}, true) : body({m.data, m.stride, false}, true);
    else body(m, false);
}
#define SPECIALISED [&](const Matrix m, const bool pairs) __attribute__((always_inline))

static Packed pack(Operand source, long outer, long depth, bool pairs, float* panels) {
    const long words = words_in(depth, pairs), padded = round_up(outer, PANEL), size = words * PANEL;
    auto place = [=](unsigned long at) { return panels + at / PANEL * size + at % PANEL; };
    specialised(source.matrix, pairs, SPECIALISED {
        if (!source.along_rows) {
            for (long word = 0; word < words; word++) {
                long at = 0;
                if ((word + 1) << pairs <= depth)
                    for (; at + LANES <= outer; at += LANES) {
                        m.prefetch((word << pairs) + AHEAD, at), m.prefetch((word << pairs) + AHEAD + 1, at);
                        vec(place(at) + word * PANEL) = words_across(m, word, at, LANES, 2 * word + 2, pairs);
                    }
                for (; at < padded; at += LANES)
                    vec(place(at) + word * PANEL) = words_across(m, word, at, outer - at, depth, pairs);
            }
            return;
        }
        for (long at = 0; at < padded; at += LANES)
            for (long word = 0; word < words; word += LANES) {
                Vec block[LANES];
                if (at + LANES <= outer && (word + LANES) << pairs <= depth) {
                    UNROLLED for (long i = 0; i < LANES; i++) {
                        m.prefetch(at + i + LANES, word << pairs), m.prefetch(at + i + LANES, (word << pairs) + LANES);
                        block[i] = words_along(m, at + i, word, (word + LANES) << pairs, pairs);
                    }
                } else {
                    for (long i = 0; i < LANES; i++)
                        block[i] = at + i < outer ? words_along(m, at + i, word, depth, pairs) : Vec{};
                }
                transpose(block);
                UNROLLED for (long i = 0; i < LANES; i++)
                    if (word + i < words) vec(place(at) + (word + i) * PANEL) = block[i];
            }
    });
    return {panels, words, pairs};
}

template <bool PAIRS>
INLINE Vec multiply_add(const char* at, Vec b, Vec total) {
    float word;
    memcpy(&word, at, sizeof word);  // a row of bf16 may begin between two words
#ifdef __AVX512BF16__
    if (PAIRS) return _mm512_dpbf16_ps(total, (__m512bh)_mm512_set1_ps(word), (__m512bh)b);
#endif
    return total + word * b;
}

// A tile's rows times each panel. The rows are `stride` bytes apart, and their words `step` bytes.
// Meanwhile it fetches the `next` rows.
template <bool PAIRS>
static __attribute__((noinline)) void multiply_rows(const void* a, long stride, long step, Packed b, long words,
                                                    const Output& out, long row, long rows, long columns, Matrix next) {
    const Matrix result = out.result, addend = out.addend, bias = floats(out.bias, 0);
    const float scale = out.scale, addend_scale = out.addend_scale;
    columns = least(columns, round_up(most(0, row + rows + out.diagonal), LANES));
    const unsigned long row_lines = next.data ? parts_of((words << PAIRS) * next.entry_bytes(), 64) : 0;
    const long lines_a_panel = parts_of(TILE_ROWS * row_lines, most(1, parts_of(columns, PANEL)));
    unsigned long ahead = 0;
    for (long column = 0; column < columns; column += PANEL) {
        for (long i = 0; i < rows; i++) {  // the memory comes while the tile is summed
            result.prefetch(row + i, column), result.prefetch(row + i, column + PANEL - 1);
            if (addend.data) addend.prefetch(row + i, column), addend.prefetch(row + i, column + PANEL - 1);
        }
        for (long lines = 0; lines < lines_a_panel; lines++, ahead++)
            if (ahead < TILE_ROWS * row_lines)
                __builtin_prefetch(next.address(ahead % TILE_ROWS, 0) + ahead / TILE_ROWS * 64, 0, 2);
        Vec tile[TILE_ROWS][2] = {};
        const char* left = (const char*)a;
        const float* right = b.data + column * b.words;
        for (long word = 0; word < words; word++, left += step, right += PANEL) {
            Vec low = vec(right), high = vec(right + LANES);
            UNROLLED for (long i = 0; i < TILE_ROWS; i++) {
                tile[i][0] = multiply_add<PAIRS>(left + i * stride, low, tile[i][0]);
                tile[i][1] = multiply_add<PAIRS>(left + i * stride, high, tile[i][1]);
            }
        }
        Vec sums[2][TILE_ROWS];  // a copy that may be indexed, so that the tile itself never leaves the registers
        UNROLLED for (long i = 0; i < TILE_ROWS; i++) sums[0][i] = tile[i][0], sums[1][i] = tile[i][1];
        for (long half = 0; half < 2; half++) {
            long at = column + half * LANES, count = columns - at;
            Vec offset = bias.data ? bias.load(0, at, count) : Vec{};
            auto finish = [&](long i, long count) __attribute__((always_inline)) {
                Vec x = sums[half][i] * scale + offset;
                if (addend.data) x += addend_scale * addend.load(row + i, at, count);
                result.store(row + i, at, x, count);
            };
            if (rows == TILE_ROWS && count >= LANES) {
                UNROLLED for (long i = 0; i < TILE_ROWS; i++) finish(i, LANES);
            } else {
                for (long i = 0; i < rows; i++) finish(i, count);
            }
        }
    }
}

// For float32 products that are one vector wide or deep, as a narrow head's are. Tiles would cost more than the sums.
static void multiply_thin(Operand a, Packed b, const Output& out, long rows, long columns, long depth) {
    constexpr long ROWS = 8;
    const long down = a.along_rows ? a.matrix.stride : 1, along = a.along_rows ? 1 : a.matrix.stride;
    const Matrix result = out.result, addend = out.addend;
    const float scale = out.scale, addend_scale = out.addend_scale;
    for (long at = 0; at < columns; at += LANES)
        for (long row = 0; row < rows; row += ROWS) {
            const float *left[ROWS], *right = b.data + at / PANEL * PANEL * b.words + at % PANEL;
            UNROLLED for (long i = 0; i < ROWS; i++) left[i] = (const float*)a.matrix.data + least(row + i, rows - 1) * down;
            Vec sums[ROWS] = {};
            for (long word = 0; word < depth; word++) {
                Vec factor = vec(right + word * PANEL);
                UNROLLED for (long i = 0; i < ROWS; i++) sums[i] += left[i][word * along] * factor;
            }
            UNROLLED for (long i = 0; i < ROWS; i++) {
                if (row + i >= rows) break;
                Vec x = sums[i] * scale;
                if (addend.data) x += addend_scale * addend.load(row + i, at, columns - at);
                result.store(row + i, at, x, columns - at);
            }
        }
}

// On this thread. `depth` may be less than what `b` was packed with.
static void multiply(Operand a, Packed b, const Output& out, long rows, long columns, long depth) {
    if (least(columns, depth) <= LANES && columns <= PANEL && !b.pairs && !a.matrix.bf16 && !out.bias)
        return multiply_thin(a, b, out, rows, columns, depth);
    static thread_local Scratch scratch;
    const long words = words_in(depth, b.pairs), padded = round_up(words, LANES);
    const auto rows_times_b = b.pairs ? multiply_rows<HAS_PAIRS> : multiply_rows<false>;
    const Matrix m = a.matrix;
    if (!a.along_rows) {
        // Where bands fill their panels, one pass over the operand's rows packs them all.
        const long together = BAND == PANEL ? rows : BAND;
        float* panels = scratch.take(packed_size(together, words));
        for (long row = 0; row < rows; row += TILE_ROWS) {
            long at = row % together;
            if (!at) pack(a.from(row, 0), least(together, rows - row), depth, b.pairs, panels);
            const float* left = panels + at / PANEL * PANEL * words + at % PANEL;
            rows_times_b(left, 4, 4 * PANEL, b, words, out, row, least(TILE_ROWS, rows - row), columns, {});
        }
        return;
    }
    const bool is_words = b.pairs ? m.bf16 && depth % 2 == 0 : !m.bf16;
    float* copy = scratch.take(TILE_ROWS * padded);
    for (long row = 0; row < rows; row += TILE_ROWS) {
        const long count = least(TILE_ROWS, rows - row);
        const Matrix next = m.from(row + TILE_ROWS, 0);
        if (is_words && count == TILE_ROWS) {
            rows_times_b(m.address(row, 0), m.stride * m.entry_bytes(), 4, b, words, out, row, count, columns, next);
            continue;
        }
        specialised(m, b.pairs, SPECIALISED {
            for (long i = 0; i < TILE_ROWS; i++)
                for (long word = 0; word < words; word += LANES)
                    vec(copy + i * padded + word) = i < count ? words_along(m, row + i, word, depth, pairs) : Vec{};
        });
        rows_times_b(copy, 4 * padded, 4, b, words, out, row, count, columns, next);
    }
}

// The size of even parts that are at most `limit`, and a multiple of `unit`.
INLINE long even_part(long size, long limit, long unit) { return round_up(parts_of(size, parts_of(size, limit)), unit); }

constexpr long BLOCK_WORDS = 256, BLOCK_COLUMNS = 256, BLOCK_ROWS = 384;  // for a second cache of 1 MB

// One block of the result, on this thread. Partial sums stay float32.
static void multiply_block(Operand a, Operand b, Output out, long rows, long columns, long depth, bool pairs) {
    static thread_local Scratch panels, sums;
    const long part = even_part(depth, BLOCK_WORDS << pairs, 2 * LANES);
    const Matrix partial = part < depth ? floats(sums.take(rows * (columns + LANES)), columns + LANES) : Matrix{};
    for (long at = 0; at < depth; at += part) {
        long count = least(part, depth - at);
        Output own = out;
        if (at) own.addend = partial, own.addend_scale = 1, own.bias = nullptr;
        if (at + count < depth) own.result = partial;
        Packed packed = pack(b.from(0, at), columns, count, pairs, panels.take(packed_size(columns, count)));
        multiply(a.from(0, at), packed, own, rows, columns, count);
        if (out.column_sums) {
            static thread_local Scratch scratch;
            float* ones = scratch.take(count);
            for (long i = 0; i < count; i++) ones[i] = 1;
            const Matrix total = floats(out.column_sums, 0);
            multiply({floats(ones, 0), true}, packed, {total, at ? total : Matrix{}}, 1, columns, count);
        }
    }
}

// A stack of products on all threads. How the result is cut changes no sum.
static void matmul(Operand a, Operand b, Output out, long stack, long rows, long columns, long depth, bool pairs) {
    const bool streams = a.along_rows && depth <= BLOCK_WORDS << pairs;  // then a block keeps nothing for its rows
    long down = streams ? 1 : parts_of(rows, BLOCK_ROWS), across = parts_of(columns, BLOCK_COLUMNS);
    const long wanted = least(pool::in_task ? 1 : +pool::threads, most(1, stack * rows * columns * depth >> 20));
    auto tasks = [&] { return stack * down * across; };
    while (tasks() < 8 * wanted && tasks() % wanted && (rows > down * BAND || columns > across * PANEL)) {
        // Each cut between rows packs `b` once more. It pays if the threads then keep the rows that they made.
        bool by_rows = rows / down * (streams ? 2 : 1) > columns / across || columns <= across * PANEL;
        (by_rows && rows > down * BAND ? down : across)++;
    }
    const long height = round_up(parts_of(rows, down), BAND), width = round_up(parts_of(columns, across), PANEL);
    parallel(tasks(), [&](long task) {
        long layer = task / (down * across), row = task / across % down * height, column = task % across * width;
        if (row >= rows || column >= columns) return;
        auto of_layer = [&](Operand x, long outer) {
            return Operand{x.matrix.from(layer * (x.along_rows ? outer : depth), 0), x.along_rows};
        };
        Output own = out;
        own.result = out.result.from(layer * rows + row, column);
        if (out.addend.data) own.addend = out.addend.from(layer * rows + row, column);
        if (out.bias) own.bias += column;
        if (out.column_sums) own.column_sums = row ? nullptr : out.column_sums + column;
        own.diagonal += row - column;
        multiply_block(of_layer(a, rows).from(row, 0), of_layer(b, columns).from(column, 0), own,
                       least(height, rows - row), least(width, columns - column), depth, pairs);
    });
}
