/* ---- Running ---- */

/* Call this before reading STATUS, so that a caller that is held up between the two sees no false timeout. */
static bool expired(bitdial_core *core) {
    return (uint32_t)(core->now(core->context) - core->started) > core->timeout;
}

bitdial_result bitdial_stop(bitdial_core *core) {
    core->running = NULL;
    core->started = core->now(core->context);
    write_register(core, BITDIAL_REG_CONTROL, BITDIAL_CONTROL_RESET);
    for (;;) {
        const bool late = expired(core);
        if (!(read_register(core, BITDIAL_REG_STATUS) & BITDIAL_STATUS_BUSY)) return BITDIAL_OK;
        if (late) return fail(core, BITDIAL_STUCK, "stuck", 0, 0);
    }
}

/* Stops a run that this driver did not start, or that it could not stop earlier. It leaves its own alone. */
static bitdial_result stop_stray_run(bitdial_core *core) {
    if (core->running || !(read_register(core, BITDIAL_REG_STATUS) & BITDIAL_STATUS_BUSY)) return BITDIAL_OK;
    return bitdial_stop(core);
}

/* Writes every register each time, so it does not matter which model ran before. */
bitdial_result bitdial_start(bitdial_model *model) {
    bitdial_core *const core = model->core;
    if (!model->file) return BITDIAL_BAD_ARGUMENT;
    if (core->running) return BITDIAL_RUNNING;
    model->finished = false;
    const bitdial_result result = make_ready(model);
    if (result) return result;
    if (model->lost_inputs) return fail(core, BITDIAL_NO_RESULT, "no input", 0, 0);

    /* The layers are taken last to first, so that each register's first layer ends in its lowest nibble. */
    const uint8_t *const allowed = layer_records(model) + BITDIAL_LAYER_ALLOWED;
    const uint32_t layers = HEADER(WIDTHS);
    uint32_t nibbles = 0;
    for (uint32_t layer = layers; layer--;) {
        uint32_t uniform = model->bits;
        while (uniform < FULL_WIDTH && !(allowed[layer * BITDIAL_LAYER_BYTES] >> (uniform - 1) & 1)) uniform++;
        nibbles = nibbles << 4 | ((model->widths ? model->widths[layer] : uniform) & 15);
        if (layer % BITDIAL_WIDTHS_PER_REGISTER == 0)
            write_register(core, BITDIAL_REG_WIDTHS + layer / BITDIAL_WIDTHS_PER_REGISTER * 4, nibbles);
    }
    /* SIZE comes first. A reset that clears BASE then clears SIZE too, and the core can access nothing. */
    write_register(core, BITDIAL_REG_SIZE, HEADER(MEMORY_BYTES));
    write_register(core, BITDIAL_REG_BASE, model->base);
    write_register(core, BITDIAL_REG_BASE_HIGH, model->base_high);
    write_register(core, BITDIAL_REG_PROGRAM, HEADER(PROGRAM_OFFSET));
    write_register(core, BITDIAL_REG_PROGRAM_BYTES, HEADER(PROGRAM_BYTES));
    core->running = model;
    write_register(core, BITDIAL_REG_CONTROL, BITDIAL_CONTROL_START);
    /* The interrupt is enabled after the start, or a DONE left from an earlier run would trigger it. */
    write_register(core, BITDIAL_REG_INTERRUPT_ENABLE, core->interrupts);
    core->started = core->now(core->context);
    return BITDIAL_OK;
}

bitdial_result bitdial_poll(bitdial_core *core) {
    bitdial_model *const model = core->running;
    if (!model) return fail(core, BITDIAL_NO_RESULT, "no run", 0, 0);
    const bool late = expired(core);
    const uint32_t status = read_register(core, BITDIAL_REG_STATUS);
    if (status & BITDIAL_STATUS_BUSY && !late) return BITDIAL_RUNNING;

    const uint32_t fault = read_register(core, BITDIAL_REG_ERROR);
    const uint32_t cycles = read_register(core, BITDIAL_REG_CYCLES);
    if (status == BITDIAL_STATUS_DONE && fault == BITDIAL_FAULT_NONE && count_resets(core) == model->resets) {
        model->cycles = cycles;
        model->finished = true;
        core->running = NULL;
        write_register(core, BITDIAL_REG_CONTROL, BITDIAL_CONTROL_ACKNOWLEDGE);
        return BITDIAL_OK;
    }
    core->failure.fault = fault;
    core->failure.offset = read_register(core, BITDIAL_REG_ERROR_OFFSET);
    core->failure.computes = read_register(core, BITDIAL_REG_COMPUTES);
    if (!status) ++core->resets; /* The run has vanished. This also covers a RESET written by someone else. */
    if (bitdial_stop(core)) return BITDIAL_STUCK;
    const bitdial_result result = make_ready(model);
    if (result) return result;
    if (fault) return fail(core, BITDIAL_FAULT, "fault", fault, BITDIAL_FAULT_NONE);
    return fail(core, BITDIAL_TIMEOUT, "timeout", 0, 0);
}

bitdial_result bitdial_run(bitdial_model *model) {
    bitdial_result result = bitdial_start(model);
    if (result) return result;
    bitdial_core *const core = model->core;
    while ((result = bitdial_poll(core)) == BITDIAL_RUNNING)
        if (core->idle) core->idle(core->context);
    return result;
}

void bitdial_interrupt(bitdial_core *core) { write_register(core, BITDIAL_REG_INTERRUPT_ENABLE, 0); }

OUT_OF_LINE static bitdial_result select_bits(bitdial_model *model, unsigned bits) {
    if (bits < 1 || bits > FULL_WIDTH)
        return fail(model->core, BITDIAL_BAD_ARGUMENT, "width", bits, FULL_WIDTH);
    if (HEADER(COLLAPSED) >> bits & 1) return fail(model->core, BITDIAL_COLLAPSED, "collapsed", bits, 0);
    model->bits = (uint8_t)bits;
    model->widths = NULL;
    return BITDIAL_OK;
}

bitdial_result bitdial_set_bits(bitdial_model *model, unsigned bits) {
    return model->file ? select_bits(model, bits) : BITDIAL_BAD_ARGUMENT;
}

bitdial_result bitdial_set_widths(bitdial_model *model, const uint8_t *widths, size_t count) {
    if (!model->file) return BITDIAL_BAD_ARGUMENT;
    const uint32_t layers = HEADER(WIDTHS);
    if (count != layers) return fail(model->core, BITDIAL_BAD_ARGUMENT, "count", (uint32_t)count, layers);
    const uint8_t *record = layer_records(model), *width = widths;
    uint32_t shares = 0;
    for (; count; --count, ++width, record += BITDIAL_LAYER_BYTES) {
        if (*width < 1 || *width > FULL_WIDTH)
            return fail(model->core, BITDIAL_BAD_ARGUMENT, "width", *width, FULL_WIDTH);
        shares += word(record + BITDIAL_LAYER_SHARES + 4 * (*width - 1));
    }
    /* The shares give an estimate. The exceptions are the widths for which a measurement says otherwise. */
    bool collapsed = shares >= BITDIAL_WHOLE_SHARE;
    const uint32_t checksum = crc32(widths, width);
    for (uint32_t left = HEADER(EXCEPTIONS); left; --left, record += 4) collapsed ^= word(record) == checksum;
    if (collapsed) return fail(model->core, BITDIAL_COLLAPSED, "collapsed", 0, 0);
    model->widths = widths;
    return BITDIAL_OK;
}
