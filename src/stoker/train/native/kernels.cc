// The functions that XLA calls. They use its C interface, whose C++ wrapper would double the time to build this.
// `ops.py` makes the calls, and says what each takes.
#include "attention.h"
#include "optimizers.h"
#include "rows.h"
#include "xla/ffi/api/c_api.h"

struct Array {
    const XLA_FFI_Buffer* buffer;

    long axis(long from_end) const { return from_end <= buffer->rank ? buffer->dims[buffer->rank - from_end] : 1; }
    long width() const { return axis(1); }
    long rows() const { return size() / width(); }
    float* floats() const { return (float*)buffer->data; }
    operator Matrix() const { return {(char*)buffer->data, width(), buffer->dtype == XLA_FFI_DataType_BF16}; }

    long size() const {
        long size = 1;
        for (long i = 0; i < buffer->rank; i++) size *= buffer->dims[i];
        return size;
    }
};

struct Call {
    const XLA_FFI_CallFrame* frame;

    long inputs() const { return frame->args.size; }
    Array in(long i) const { return {(XLA_FFI_Buffer*)frame->args.args[i]}; }
    Array out(long i) const { return {(XLA_FFI_Buffer*)frame->rets.rets[i]}; }
    bool pairs() const { return HAS_PAIRS && (*this)["bf16"]; }

    // A setting. All are float32.
    float operator[](const char* name) const {
        for (long i = 0; i < frame->attrs.size; i++) {
            const XLA_FFI_ByteSpan* own = frame->attrs.names[i];
            if (own->len == strlen(name) && !memcmp(own->ptr, name, own->len))
                return *(float*)((XLA_FFI_Scalar*)frame->attrs.attrs[i])->value;
        }
        abort();
    }
};

static XLA_FFI_Error* serve(XLA_FFI_CallFrame* frame, void (*kernel)(Call)) {
    if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
        XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
        metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
        metadata->traits = 0;
        return nullptr;
    }
    int64_t threads = 1;
    XLA_FFI_ThreadPool_NumThreads_Args asked = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &threads};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_NumThreads(&asked)) return error;
    pool::grow_to(threads);
    kernel({frame});
    return nullptr;
}

#define KERNEL(name)                                                                                        \
    static void name##_kernel(Call call);                                                                   \
    extern "C" XLA_FFI_Error* stoker_##name(XLA_FFI_CallFrame* frame) { return serve(frame, name##_kernel); } \
    static void name##_kernel(Call call)

KERNEL(matmul) {
    Array a = call.in(0), result = call.out(0);
    const bool a_along_rows = call["a_along_rows"];
    Output out = {result};
    if (call["has_bias"]) out.bias = call.in(2).floats();
    if (call["has_addend"]) out.addend = call.in(call.inputs() - 1);
    matmul({a, a_along_rows}, {call.in(1), (bool)call["b_along_rows"]}, out, result.axis(3), result.axis(2),
           result.width(), a.axis(a_along_rows ? 1 : 2), call.pairs());
}

// One call, or XLA would run its products side by side, on more threads than there are cores.
KERNEL(linear_backward) {
    Array x = call.in(0);
    for (long layer = 0; 1 + 2 * layer < call.inputs(); layer++) {
        Array weight = call.in(1 + 2 * layer), gradient = call.in(2 + 2 * layer);
        Output of_x = {call.out(0), layer ? call.out(0) : Matrix{}}, of_weight = {call.out(1 + 2 * layer)};
        if (Array of_bias = call.out(2 + 2 * layer); of_bias.size()) of_weight.column_sums = of_bias.floats();
        matmul({x, false}, {gradient, false}, of_weight, 1, x.width(), weight.width(), x.rows(), call.pairs());
        matmul({gradient, true}, {weight, true}, of_x, 1, x.rows(), x.width(), weight.width(), call.pairs());
    }
}

// The adapters' first factors lie side by side, and so do their products with x. A layer with no adapter has rank 0.
KERNEL(lora) {
    Array x = call.in(0), low = call.out(0);
    const bool pairs = call.pairs(), has_stream = (call.inputs() - 2) % 3;
    const long tokens = x.rows();
    if (low.width()) matmul({x, true}, {call.in(1), false}, {low, {}, nullptr, call["scale"]}, 1, tokens, low.width(), x.width(), pairs);
    for (long layer = 0, column = 0; 4 + 3 * layer < call.inputs(); layer++) {
        Array weight = call.in(2 + 3 * layer), bias = call.in(3 + 3 * layer), second = call.in(4 + 3 * layer);
        const long rank = second.axis(2);
        Output out = {call.out(1 + layer), has_stream ? call.in(call.inputs() - 1) : Matrix{}};
        if (rank) {  // first, so that a bf16 result is rounded once at its full size
            matmul({Matrix(low).from(0, column), true}, {second, false}, out, 1, tokens, weight.width(), rank, pairs);
            out.addend = out.result;
        }
        if (bias.size()) out.bias = bias.floats();
        matmul({x, true}, {weight, false}, out, 1, tokens, weight.width(), x.width(), pairs);
        column += rank;
    }
}

KERNEL(lora_backward) {
    Array x = call.in(0), firsts = call.in(1);
    const Matrix low = call.in(2), of_x = call.out(0), of_low = call.out(2);
    const bool pairs = call.pairs();
    const long tokens = x.rows(), ranks = firsts.width(), layers = call.inputs() / 3 - 1;
    for (long layer = 0, column = 0; layer < layers; layer++) {
        Array second = call.in(4 + 3 * layer), gradient = call.in(5 + 3 * layer);
        const long rank = second.axis(2), outputs = gradient.width();
        if (!rank) continue;
        matmul({low.from(0, column), false}, {gradient, false}, {call.out(3 + layer)}, 1, rank, outputs, tokens, pairs);
        Output out = {of_low.from(0, column), {}, nullptr, call["scale"]};
        matmul({gradient, true}, {second, true}, out, 1, tokens, rank, outputs, pairs);
        column += rank;
    }
    if (ranks) {
        matmul({x, false}, {of_low, false}, {call.out(1)}, 1, x.width(), ranks, tokens, pairs);
        matmul({of_low, true}, {firsts, true}, {of_x}, 1, tokens, x.width(), ranks, pairs);
    }
    for (long layer = 0; layer < layers; layer++) {
        Array weight = call.in(3 + 3 * layer), gradient = call.in(5 + 3 * layer);
        Output out = {of_x, ranks || layer ? of_x : Matrix{}};
        matmul({gradient, true}, {weight, true}, out, 1, tokens, x.width(), weight.width(), pairs);
    }
}

// Three arrays, or one that holds them side by side.
template <typename Get>
static QKV qkv_of(Call call, const Get& array) {
    if (!call["joined"]) return {array(0), array(1), array(2)};
    const long queries = call["heads"] * call["width"], keys = call["key_heads"] * call["width"];
    const Matrix all = array(0);
    return {all, all.from(0, queries), all.from(0, queries + keys)};
}

static Attention attention_of(Call call) {
    const long heads = call["heads"], key_heads = call["key_heads"], length = call["length"], width = call["width"];
    const int32_t* reach = call.in(0).size() ? (int32_t*)call.in(0).buffer->data : nullptr;
    QKV qkv = qkv_of(call, [&](long i) { return call.in(1 + i); });
    const long sequences = call.in(1).rows() / length;
    return {qkv, reach, sequences, length, heads, key_heads, width, call["scale"], call.pairs(), (bool)call["causal"]};
}

KERNEL(attention) { attention_of(call).forward(call.out(0)); }
KERNEL(attention_backward) {
    attention_of(call).backward(call.in(call.inputs() - 1), qkv_of(call, [&](long i) { return call.out(i); }));
}

static Norm norm_of(Call call) {
    Array x = call.in(0);
    return {x, call.in(1), call.in(2), x.rows(), x.width(), call["epsilon"], (bool)call["centre"], (long)call["length"]};
}

KERNEL(norm) { norm_of(call).forward(call.out(0)); }
KERNEL(norm_backward) {
    norm_of(call).backward(call.in(3), call.inputs() > 4 ? call.in(4) : Matrix{}, call.out(0), call.out(1));
}

KERNEL(rotate) {
    Array x = call.in(0), cosines = call.in(1);
    Matrix heads = x, turned = call.out(0);
    heads.stride = turned.stride = x.axis(2) * x.width();
    rotate(heads, cosines, call.in(2), turned, x.size() / heads.stride, heads.stride, cosines.rows(), call["sign"]);
}

KERNEL(swiglu) { swiglu(call.in(0), call.in(1), call.out(0), call.in(0).rows(), call.in(0).width()); }
KERNEL(swiglu_backward) {
    swiglu_backward(call.in(0), call.in(1), call.in(2), call.out(0), call.out(1), call.in(0).rows(), call.in(0).width());
}

KERNEL(gelu) { gelu(call.in(0), call.out(0), call.in(0).rows(), call.in(0).width()); }
KERNEL(gelu_backward) { gelu_backward(call.in(0), call.in(1), call.out(0), call.in(0).rows(), call.in(0).width()); }

KERNEL(cross_entropy) {
    Array logits = call.in(0);
    cross_entropy(logits, (int32_t*)call.in(1).buffer->data, call.out(0).floats(), call.out(1), logits.rows(),
                  logits.width(), call["weight"], call["z_loss"]);
}

// Takes `each` arguments for each array after the first `skipped`, and fills in a row of the first result for each.
template <typename Describe, typename Use>
static void with_arrays(Call call, long skipped, long each, const Describe& describe, const Use& use) {
    const long count = (call.inputs() - skipped) / each;
    Weights* arrays = (Weights*)malloc(count * sizeof(Weights));
    for (long i = 0; i < count; i++) {
        Array own = call.in(skipped + i * each);
        arrays[i] = {{}, own, {}, {}, own.rows(), own.width(), own.buffer->rank > 1, call.out(0).floats() + 2 * i};
        describe(arrays[i], i);
    }
    use(arrays, count);
    free(arrays);
}

KERNEL(squares) { with_arrays(call, 0, 1, [](Weights&, long) {}, gradient_squares); }

KERNEL(adamw) {
    auto describe = [&](Weights& array, long i) {
        array.weights = call.out(1 + 3 * i), array.first = call.out(2 + 3 * i), array.second = call.out(3 + 3 * i);
    };
    with_arrays(call, 1, 4, describe, [&](Weights* arrays, long count) { adamw(*(Step*)call.in(0).floats(), arrays, count); });
}

KERNEL(muon) {
    auto describe = [&](Weights& array, long i) {
        array.first = Matrix(call.out(1)).from(i * array.rows, 0), array.weights = call.out(2 + i);
    };
    with_arrays(call, 2, 2, describe,
                [&](Weights* arrays, long count) { muon(*(Step*)call.in(0).floats(), arrays, count, call.pairs()); });
}
