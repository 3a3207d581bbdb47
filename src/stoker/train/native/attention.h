// Attention that keeps no weights: a panel of queries at a time, whose scores stay in the cache.
// Scores are [keys, queries], so a softmax runs down whole vectors.
#pragma once
#include "matmul.h"

struct QKV {
    Matrix queries, keys, values;  // each [sequences * length, its heads * width]
};

struct Attention {
    QKV qkv;
    const int32_t* reach;  // how many tokens before it each sees, or null for all. No token sees further back than an earlier one
    long sequences, length, heads, key_heads, width;
    float scale;
    bool pairs, causal;

    // One head's columns for one sequence.
    Matrix head_of(Matrix m, long sequence, long head) const { return m.from(sequence * length, head * width); }

    // scores[key, query] = rows[key] . panel[query]
    void dots(Matrix rows, Matrix panel, long count, long end, float factor, float* scores) const {
        static thread_local Scratch scratch;
        Packed packed = pack({panel, true}, count, width, pairs, scratch.take(PANEL * width));
        multiply({rows, true}, packed, {floats(scores, PANEL), {}, nullptr, factor}, end, PANEL, width);
    }

    // The first key that a panel of queries sees. It is even, because bf16 values are packed in pairs.
    long first_key(long sequence, long start) const { return reach ? (start - reach[sequence * length + start]) & ~1l : 0; }

    // Past the last key that it sees.
    long end_of_keys(long start) const { return causal ? least(length, start + PANEL) : length; }

    // Of the keys from `begin` to `end`.
    void weights(long sequence, Matrix queries, Matrix keys, long begin, long start, long end, float* scores) const {
        const long count = least(PANEL, length - start);
        dots(keys.from(begin, 0), queries.from(start, 0), count, end - begin, scale, scores);
        for (long half = 0; half < PANEL; half += LANES) {
            auto at = [&](long key) -> Vec& { return vec(scores + half + (key - begin) * PANEL); };
            Vec places = lane_numbers() + (float)(start + half), top = splat(-INFINITY), total = {};
            for (long key = start; causal && key < end; key++) at(key) = places < (float)key ? splat(-INFINITY) : at(key);
            for (long query = start + half; reach && query < least(end, start + half + LANES); query++)
                for (long key = begin; key < query - reach[sequence * length + query]; key++)
                    scores[(key - begin) * PANEL + query - start] = -INFINITY;
            for (long key = begin; key < end; key++) top = larger(top, at(key));
            for (long key = begin; key < end; key++) total += at(key) = exponential(at(key) - top);
            Vec share = first(count - half, 1.0f / total);
            for (long key = begin; key < end; key++) at(key) *= share;
        }
    }

    static Packed from_key(Packed packed, long key) {
        return {packed.data + words_in(key, packed.pairs) * PANEL, packed.words, packed.pairs};
    }

    void forward(Matrix mixed) const {
        parallel(sequences * heads, [&](long task) {
            static thread_local Scratch scratch;
            long sequence = task / heads, head = task % heads, shared = head / (heads / key_heads);
            Matrix queries = head_of(qkv.queries, sequence, head), keys = head_of(qkv.keys, sequence, shared);
            float *scores = scratch.take(length * PANEL + packed_size(width, length)), *panels = scores + length * PANEL;
            Packed values = pack({head_of(qkv.values, sequence, shared), false}, width, length, pairs, panels);
            for (long start = 0; start < length; start += PANEL) {
                const long begin = first_key(sequence, start), end = end_of_keys(start);
                weights(sequence, queries, keys, begin, start, end, scores);
                Output out = {head_of(mixed, sequence, head).from(start, 0)};
                const long count = least(PANEL, length - start);
                multiply({floats(scores, PANEL), false}, from_key(values, begin), out, count, width, end - begin);
            }
        });
    }

    // sums[key] += scores[key, query] * panel[query]
    void gather(float* scores, Matrix panel, long count, long end, Matrix sums) const {
        static thread_local Scratch scratch;
        Packed packed = pack({panel, false}, width, count, pairs, scratch.take(packed_size(width, PANEL)));
        multiply({floats(scores, PANEL), true}, packed, {sums, sums}, end, width, count);
    }

    void backward(Matrix of_mixed, QKV of_qkv) const {
        parallel(sequences * key_heads, [&](long task) {
            static thread_local Scratch scratch;
            const long sequence = task / key_heads, shared = task % key_heads, group = heads / key_heads;
            const long size = packed_size(width, length);
            float *scores = scratch.take(2 * length * PANEL + 3 * size), *of_scores = scores + length * PANEL;
            float *panels = of_scores + length * PANEL, *sums = panels + size;
            memset(sums, 0, 2 * size * sizeof(float));
            Matrix of_keys = floats(sums, size / length), of_values = floats(sums + size, size / length);
            Matrix keys = head_of(qkv.keys, sequence, shared), values = head_of(qkv.values, sequence, shared);
            Packed packed_keys = pack({keys, false}, width, length, pairs, panels);
            for (long head = shared * group; head < (shared + 1) * group; head++)
                for (long start = 0; start < length; start += PANEL) {
                    const long begin = first_key(sequence, start), end = end_of_keys(start);
                    const long count = least(PANEL, length - start), seen = end - begin;
                    Matrix queries = head_of(qkv.queries, sequence, head);
                    Matrix gradient = head_of(of_mixed, sequence, head).from(start, 0);
                    weights(sequence, queries, keys, begin, start, end, scores);
                    dots(values.from(begin, 0), gradient, count, seen, 1, of_scores);
                    for (long half = 0; half < PANEL; half += LANES) {
                        Vec mean = {};
                        for (long at = half; at < seen * PANEL; at += PANEL) mean += vec(scores + at) * vec(of_scores + at);
                        for (long at = half; at < seen * PANEL; at += PANEL)
                            vec(of_scores + at) = vec(scores + at) * (vec(of_scores + at) - mean) * scale;
                    }
                    Output of_queries = {head_of(of_qkv.queries, sequence, head).from(start, 0)};
                    multiply({floats(of_scores, PANEL), false}, from_key(packed_keys, begin), of_queries, count, width, seen);
                    gather(of_scores, queries.from(start, 0), count, seen, of_keys.from(begin, 0));
                    gather(scores, gradient, count, seen, of_values.from(begin, 0));
                }
            for (long key = 0; key < length; key++)
                for (long at = 0; at < width; at += LANES) {
                    head_of(of_qkv.keys, sequence, shared).store(key, at, of_keys.load(key, at), width - at);
                    head_of(of_qkv.values, sequence, shared).store(key, at, of_values.load(key, at), width - at);
                }
        });
    }
};
