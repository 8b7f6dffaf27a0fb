/* ---- Loading ---- */

static uint32_t crc32(const uint8_t *bytes, const uint8_t *end) {
    static const uint32_t by_nibble[16] = {
        0x00000000, 0x1db71064, 0x3b6e20c8, 0x26d930ac, 0x76dc4190, 0x6b6b51f4, 0x4db26158, 0x5005713c,
        0xedb88320, 0xf00f9344, 0xd6d6a3e8, 0xcb61b38c, 0x9b64c2b0, 0x86d3d2d4, 0xa00ae278, 0xbdbdf21c,
    };
    uint32_t crc = UINT32_MAX;
    while (bytes < end) {
        crc ^= *bytes++;
        crc = crc >> 4 ^ by_nibble[crc & 15];
        crc = crc >> 4 ^ by_nibble[crc & 15];
    }
    return ~crc;
}

/* Subtracts `count * size` from `room`, or returns false if that is more than is left. It cannot overflow. */
static bool take(uint32_t *room, uint32_t count, uint32_t size) {
    if (size && count > *room / size) return false;
    *room -= count * size;
    return true;
}

/* Returns whether every access to a tensor stays inside the memory, the file and the user's array. */
static bool tensor_fits(const bitdial_model *model, const uint32_t *record) {
    const uint32_t height = TENSOR(HEIGHT), width = TENSOR(WIDTH);
    const uint32_t channels = TENSOR(CHANNELS), band = TENSOR(BAND);
    const uint32_t elements = TENSOR(ELEMENTS), item_bytes = TENSOR(ITEM_BYTES);
    if (!height || !width || !channels || !band || elements / height / width != channels) return false;
    if (item_bytes != 1 && item_bytes != 2 && item_bytes != 4) return false;

    uint32_t array = elements - 1;
    const uint32_t *const axes = &TENSOR(AXES);
    for (uint32_t axis = 0; axis < BITDIAL_AXES; ++axis)
        if (!take(&array, axes[2 * axis] - 1, axes[2 * axis + 1])) return false;

    uint32_t memory = HEADER(MEMORY_BYTES), sample = TENSOR(SAMPLE_STEP);
    uint32_t header = HEADER(DATA_OFFSET) - SCALING_BYTES;
    return take(&memory, 1, TENSOR(OFFSET)) && take(&memory, HEADER(BATCH), sample) &&
           take(&sample, (height - 1) / band, TENSOR(ROW_STEP)) &&
           take(&sample, width - 1, TENSOR(PIXEL_STEP)) && sample / item_bytes / band >= channels &&
           take(&header, 1, TENSOR(SCALING_OFFSET)) &&
           take(&header, channels - 1, TENSOR(SCALING_STEP));
}

/* Returns whether the header's sizes agree with each other, and every tensor fits. */
static bool layout_fits(const bitdial_model *model, const uint8_t *file) {
    const uint32_t inputs = HEADER(INPUTS), outputs = HEADER(OUTPUTS), layers = HEADER(WIDTHS);
    uint32_t header = HEADER(DATA_OFFSET), data = HEADER(FILE_BYTES);
    if (!take(&data, 1, header) || data > HEADER(MEMORY_BYTES) || layers > BITDIAL_MAX_WIDTHS ||
        !take(&header, 1, BITDIAL_HEADER_BYTES + layers * BITDIAL_LAYER_BYTES) ||
        !take(&header, inputs, BITDIAL_TENSOR_BYTES) || !take(&header, outputs, BITDIAL_TENSOR_BYTES) ||
        !take(&header, HEADER(EXCEPTIONS), 4))
        return false;
    for (uint32_t index = 0; index < inputs + outputs; ++index) {
        uint32_t record[TENSOR_WORDS];
        read_record(record, file, index);
        if (!tensor_fits(model, record)) return false;
    }
    return true;
}

/* Compares two numbers, and records them as the failure if they differ. */
static bool differs(bitdial_core *core, const char *what, uint32_t found, uint32_t expected) {
    return found != expected && fail(core, BITDIAL_BAD_IMAGE, what, found, expected);
}

static bitdial_result check_file(bitdial_model *model, const uint8_t *file, size_t size) {
    bitdial_core *const core = model->core;
    if (size < BITDIAL_HEADER_BYTES)
        return fail(core, BITDIAL_BAD_IMAGE, "file size", (uint32_t)size, BITDIAL_HEADER_BYTES);
    decode(model->header, file, BITDIAL_HEADER_BYTES / 4);
    if (differs(core, "file magic", HEADER(MAGIC), BITDIAL_FILE_MAGIC) ||
        differs(core, "file version", HEADER(FILE_VERSION), BITDIAL_FILE_VERSION))
        return BITDIAL_BAD_IMAGE;
    const uint32_t whole = HEADER(FILE_BYTES);
    if (size < whole) return fail(core, BITDIAL_BAD_IMAGE, "file size", (uint32_t)size, whole);
    const uint32_t checksum = crc32(file + BITDIAL_HEADER_CHECKSUM + 4, file + whole);
    if (differs(core, "checksum", checksum, HEADER(CHECKSUM)) ||
        differs(core, "format version", HEADER(CORE_VERSION), BITDIAL_VERSION))
        return BITDIAL_BAD_IMAGE;
    return layout_fits(model, file) ? BITDIAL_OK : fail(core, BITDIAL_BAD_IMAGE, "layout", 0, 0);
}

static bitdial_result check_core(const bitdial_model *model) {
    bitdial_core *const core = model->core;
    static const char *const names[] = BITDIAL_CONFIG_NAMES;
    const uint32_t *const config = &HEADER(CONFIG);
    if (differs(core, "magic", read_register(core, BITDIAL_REG_MAGIC), BITDIAL_MAGIC) ||
        differs(core, "version", read_register(core, BITDIAL_REG_VERSION), BITDIAL_VERSION))
        return BITDIAL_WRONG_CORE;
    for (uint32_t field = 0; field < sizeof names / sizeof *names; ++field)
        if (differs(core, names[field], read_register(core, BITDIAL_REG_CONFIG + 4 * field), config[field]))
            return BITDIAL_WRONG_CORE;
    return BITDIAL_OK;
}

static bitdial_result check_memory(const bitdial_model *model, const uint8_t *file, size_t size) {
    bitdial_core *const core = model->core;
    const uint32_t needed = HEADER(MEMORY_BYTES), low = model->base, high = model->base_high;
    const uint32_t high_bits = read_register(core, BITDIAL_REG_ADDRESS_BITS) - 32;
    const uintptr_t distance = (uintptr_t)model->memory - (uintptr_t)file;
    if (size < needed) return fail(core, BITDIAL_BAD_MEMORY, "memory size", (uint32_t)size, needed);
    if (low % BITDIAL_BASE_ALIGNMENT)
        return fail(core, BITDIAL_BAD_MEMORY, "alignment", low, BITDIAL_BASE_ALIGNMENT);
    if (needed - 1 > ~low || (high_bits < 32 && high >> high_bits))
        return fail(core, BITDIAL_BAD_MEMORY, "address range", 0, 0);
    /* The memory must either start exactly at the file's data, or not touch the file at all. */
    if (distance != HEADER(DATA_OFFSET) && (distance < HEADER(FILE_BYTES) || 0 - distance < needed))
        return fail(core, BITDIAL_BAD_MEMORY, "overlap", 0, 0);
    return BITDIAL_OK;
}

/* Copies the file's data to the model's memory, and fills the inputs with their padding. */
static void fill_memory(bitdial_model *model) {
    const uint8_t *const file = model->file;
    model->resets = count_resets(model->core); /* First, so that a reset during the copy is noticed later. */
    model->finished = false;
    uint8_t *target = model->memory;
    const uint8_t *source = file + HEADER(DATA_OFFSET), *const end = file + HEADER(FILE_BYTES);
    if (source != target)
        while (source < end) *target++ = *source++;
    for (uint32_t input = HEADER(INPUTS); input--;) {
        uint32_t record[TENSOR_WORDS];
        read_record(record, file, input);
        const uint8_t fill = (uint8_t)TENSOR(FILL);
        target = model->memory + TENSOR(OFFSET);
        for (uint32_t left = HEADER(BATCH) * TENSOR(SAMPLE_STEP); left; --left) *target++ = fill;
    }
    /* Flush all of it, since a dirty line that the cache evicted later would overwrite the core's results. */
    flush(model->core, model->memory, HEADER(MEMORY_BYTES));
}

/* Stops any stray run, and checks that the core has not been reset since the model's memory was filled. A
 * reset can also stop a memory's refresh, so after one this fills it again and returns BITDIAL_WAS_RESET. */
static bitdial_result make_ready(bitdial_model *model) {
    bitdial_core *const core = model->core;
    const uint8_t *const file = model->file;
    bitdial_result result = stop_stray_run(core);
    if (result || count_resets(core) == model->resets) return result;

    /* A file that runs in place lies in that same memory, so it is checked again, past the cache. */
    if (core->invalidate) core->invalidate(core->context, model->memory, HEADER(MEMORY_BYTES));
    result = check_file(model, file, HEADER(FILE_BYTES));
    if (result) {
        model->file = NULL;
        return result;
    }
    fill_memory(model);
    model->lost_inputs = HEADER(INPUTS) < 32 ? ((uint32_t)1 << HEADER(INPUTS)) - 1 : UINT32_MAX;
    return fail(core, BITDIAL_WAS_RESET, "reset", 0, 0);
}

uint32_t bitdial_data_offset(const void *file, size_t file_size) {
    return file_size < BITDIAL_HEADER_BYTES ? 0 : word((const uint8_t *)file + BITDIAL_HEADER_DATA_OFFSET);
}

bitdial_result bitdial_load(bitdial_model *model, bitdial_core *core, const void *file, size_t file_size,
                            void *memory, size_t memory_size, uint64_t address) {
    const uint8_t *const bytes = file;
    if (core->running == model) return BITDIAL_RUNNING;
    model->file = NULL;
    model->core = core;
    model->memory = memory;
    model->base = (uint32_t)address;
    model->base_high = (uint32_t)(address >> 32);
    model->cycles = 0;
    model->lost_inputs = 0;
    if (!core->read || !core->write || !core->now) return fail(core, BITDIAL_BAD_ARGUMENT, "hooks", 0, 0);
    if (!core->timeout || core->timeout > INT32_MAX) return fail(core, BITDIAL_BAD_ARGUMENT, "timeout", 0, 0);
    bitdial_result result = check_file(model, bytes, file_size);
    if (!result) result = check_core(model);
    if (!result) result = check_memory(model, bytes, memory_size);
    if (!result) result = stop_stray_run(core);
    if (!result) result = select_bits(model, FULL_WIDTH);
    if (result) return result;

    model->file = bytes;
    fill_memory(model);
    return BITDIAL_OK;
}
