/* ---- Inputs and outputs ---- */

/* The state of copying one sample between the user's array and the core's memory. */
typedef struct transfer {
    union {
        const void *context;
        const int8_t *from_codes;
        const int16_t *from_codes16;
        float *to_floats;
        int32_t *to_codes;
    } array;
    bitdial_source *source;
    const uint8_t *scaling;
    uint32_t code_bytes; /* The size of the codes that the user passes in, or 0 if any size will do. */
    uint32_t place, record[TENSOR_WORDS], counters[BITDIAL_AXES];
} transfer;

/* Copies one pixel. Each kind of array has its own function, so that a program that uses only codes links no
 * floating-point routine. */
typedef void pixel_mover(transfer *, uint8_t *pixel);

/* Checks the arguments, and copies one sample of an input or an output with `move_pixel`. */
static bitdial_result move(bitdial_model *model, bool output, uint32_t index, uint32_t sample, size_t count,
                           transfer *t, pixel_mover *move_pixel) {
    bitdial_core *const core = model->core;
    const uint8_t *const file = model->file;
    if (!file) return BITDIAL_BAD_ARGUMENT;
    if (core->running == model) return BITDIAL_RUNNING;
    const uint32_t inputs = HEADER(INPUTS), tensors = output ? HEADER(OUTPUTS) : inputs;
    const uint32_t batch = HEADER(BATCH);
    if (index >= tensors) return fail(core, BITDIAL_BAD_ARGUMENT, "index", index, tensors);
    if (sample >= batch) return fail(core, BITDIAL_BAD_ARGUMENT, "sample", sample, batch);
    /* After a reset, a write can go ahead if it replaces all the input that was lost. */
    const bitdial_result result = make_ready(model);
    if (result && (result != BITDIAL_WAS_RESET || output || inputs * batch > 1)) return result;
    const uint32_t *const record = t->record;
    read_record(t->record, file, output ? inputs + index : index);
    const uint32_t elements = TENSOR(ELEMENTS), size = TENSOR(SAMPLE_STEP);
    if (count != elements) return fail(core, BITDIAL_BAD_ARGUMENT, "count", (uint32_t)count, elements);
    if (!output && t->code_bytes && t->code_bytes != TENSOR(ITEM_BYTES))
        return fail(core, BITDIAL_BAD_ARGUMENT, "code size", t->code_bytes, TENSOR(ITEM_BYTES));
    if (output && !model->finished) return fail(core, BITDIAL_NO_RESULT, "no run", 0, 0);

    t->scaling = file + TENSOR(SCALING_OFFSET);
    t->place = 0;
    for (uint32_t axis = 0; axis < BITDIAL_AXES; ++axis) t->counters[axis] = 0;

    uint8_t *const start = model->memory + TENSOR(OFFSET) + sample * size;
    const uint32_t band = TENSOR(BAND), pixel_step = TENSOR(PIXEL_STEP);
    if (output && core->invalidate) core->invalidate(core->context, start, size);
    for (uint32_t y = 0; y < TENSOR(HEIGHT); ++y) {
        uint32_t at = y / band * TENSOR(ROW_STEP) + y % band * TENSOR(CHANNELS) * TENSOR(ITEM_BYTES);
        for (uint32_t x = TENSOR(WIDTH); x; --x, at += pixel_step) move_pixel(t, start + at);
    }
    if (output) return make_ready(model); /* A reset during the copy may have spoiled it. */
    flush(core, start, size);
    model->lost_inputs &= ~((uint32_t)1 << (index % 32));
    return BITDIAL_OK;
}

/* Steps through the elements in (height, width, channel) order, and returns each one's index in the user's
 * array of floats. */
static uint32_t next_place(transfer *t) {
    const uint32_t place = t->place, *const record = t->record, *const axes = &TENSOR(AXES);
    for (uint32_t axis = 0; axis < BITDIAL_AXES; ++axis) {
        const uint32_t length = axes[2 * axis], stride = axes[2 * axis + 1];
        t->place += stride;
        if (++t->counters[axis] < length) break;
        t->counters[axis] = 0;
        t->place -= length * stride;
    }
    return place;
}

OUT_OF_LINE static int32_t code_at(const uint32_t *record, const uint8_t *pixel, uint32_t channel) {
    const uint8_t *const code = pixel + channel * TENSOR(ITEM_BYTES);
    if (TENSOR(ITEM_BYTES) == 4) return (int32_t)word(code);
    return TENSOR(ITEM_BYTES) == 1 ? (int8_t)code[0] : code[0] + 256 * (int8_t)code[1];
}

/* Writes an int8 or an int16 code, and returns the address after it. */
static uint8_t *put_code(uint8_t *place, int32_t code, bool int16) {
    *place++ = (uint8_t)code;
    if (int16) *place++ = (uint8_t)((uint32_t)code >> 8);
    return place;
}

static void put_codes(transfer *t, uint8_t *pixel) {
    const uint32_t *const record = t->record;
    const bool int16 = t->code_bytes == 2;
    for (uint32_t left = TENSOR(CHANNELS); left; --left)
        pixel = put_code(pixel, int16 ? *t->array.from_codes16++ : *t->array.from_codes++, int16);
}

static void get_codes(transfer *t, uint8_t *pixel) {
    const uint32_t *const record = t->record;
    for (uint32_t channel = 0; channel < TENSOR(CHANNELS); ++channel)
        *t->array.to_codes++ = code_at(record, pixel, channel);
}

typedef union {
    float value;
    uint32_t bits;
} single;

float bitdial_float_at(const void *bytes, uint32_t index) {
    single x;
    x.bits = word((const uint8_t *)bytes + 4 * (size_t)index);
    return x.value;
}

/* Rounds as the Python driver does. `volatile` keeps the compiler from fusing or cancelling the steps. */
static void put_floats(transfer *t, uint8_t *pixel) {
    const uint32_t *const record = t->record;
    const uint32_t sign = 0x80000000, far = 0x47800000 /* 65536 */;
    const bool int16 = TENSOR(ITEM_BYTES) == 2;
    const int32_t most = int16 ? INT16_MAX : INT8_MAX;
    /* Floats near 1.5 * 2^23 are whole numbers, so adding it rounds a value into the low bits. Values are
     * first limited to `far`, which keeps the sum near it and still saturates the code. */
    const single rounder = {12582912.0f};
    for (uint32_t channel = 0; channel < TENSOR(CHANNELS); ++channel) {
        const uint8_t *const pair = t->scaling + channel * TENSOR(SCALING_STEP);
        const volatile float scaled = t->source(t->array.context, next_place(t)) * bitdial_float_at(pair, 0);
        single x = {scaled + bitdial_float_at(pair, 1)};
        if ((x.bits & ~sign) > far) x.bits = (x.bits & sign) | far;
        x.value += rounder.value;
        const int32_t code = (int32_t)x.bits - (int32_t)rounder.bits + (int8_t)TENSOR(ZERO_POINT);
        pixel = put_code(pixel, code < ~most ? ~most : code > most ? most : code, int16);
    }
}

static void get_floats(transfer *t, uint8_t *pixel) {
    const uint32_t *const record = t->record;
    const uint32_t *const halves = &TENSOR(SCALE);
    const union {
        uint64_t bits;
        double value;
    } scale = {(uint64_t)halves[1] << 32 | halves[0]};
    for (uint32_t channel = 0; channel < TENSOR(CHANNELS); ++channel) {
        const double steps = (double)code_at(record, pixel, channel) - (int8_t)TENSOR(ZERO_POINT);
        t->array.to_floats[next_place(t)] = (float)(steps * scale.value);
    }
}

bitdial_result bitdial_write_from(bitdial_model *model, unsigned input, unsigned sample,
                                  bitdial_source *source, const void *context, size_t count) {
    const uint32_t infinity = 0x7f800000;
    if (!model->file) return BITDIAL_BAD_ARGUMENT;
    for (uint32_t place = 0; place < count; ++place) {
        const single x = {source(context, place)};
        if ((x.bits & infinity) == infinity)
            return fail(model->core, BITDIAL_BAD_ARGUMENT, "not finite", place, 0);
    }
    transfer t;
    t.array.context = context;
    t.source = source;
    t.code_bytes = 0;
    return move(model, false, input, sample, count, &t, put_floats);
}

static float element(const void *values, uint32_t index) { return ((const float *)values)[index]; }

bitdial_result bitdial_write_floats(bitdial_model *model, unsigned input, unsigned sample,
                                    const float *values, size_t count) {
    return bitdial_write_from(model, input, sample, element, values, count);
}

bitdial_result bitdial_write_codes(bitdial_model *model, unsigned input, unsigned sample, const int8_t *codes,
                                   size_t count) {
    transfer t;
    t.array.from_codes = codes;
    t.code_bytes = 1;
    return move(model, false, input, sample, count, &t, put_codes);
}

bitdial_result bitdial_write_codes16(bitdial_model *model, unsigned input, unsigned sample,
                                     const int16_t *codes, size_t count) {
    transfer t;
    t.array.from_codes16 = codes;
    t.code_bytes = 2;
    return move(model, false, input, sample, count, &t, put_codes);
}

bitdial_result bitdial_read_floats(bitdial_model *model, unsigned output, unsigned sample, float *values,
                                   size_t count) {
    transfer t;
    t.array.to_floats = values;
    return move(model, true, output, sample, count, &t, get_floats);
}

bitdial_result bitdial_read_codes(bitdial_model *model, unsigned output, unsigned sample, int32_t *codes,
                                  size_t count) {
    transfer t;
    t.array.to_codes = codes;
    return move(model, true, output, sample, count, &t, get_codes);
}
