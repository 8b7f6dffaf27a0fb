// Runs the C driver against the Verilated core, by commands on standard input. Each gets one line in answer.
//
// The driver's memory is a write-back cache in front of the simulated one: it starts dirty, changes only when
// a range is invalidated, and loses its dirty lines to the memory at the end of each run.
#include <fstream>
#include <iostream>

#include "bitdial.h"
#include "memory.h"
#include "text_image.h"

extern "C" {
void* sim_open(const Settings*, const char*);
void sim_close(void*);
void sim_reset(void*);
uint64_t sim_cycles(void*);
const char* sim_violation(void*);
int sim_run(void*, uint64_t);
int64_t sim_access(void*, int, uint32_t, uint32_t);
void sim_read(void*, uint64_t, uint8_t*, uint64_t);
void sim_write(void*, uint64_t, const uint8_t*, uint64_t);

bitdial_result classifier_open(bitdial_core*, void*, uint64_t);
bitdial_result classify(const float*, unsigned, unsigned*);
}

namespace {

constexpr size_t LINE = 64, SLOT_BYTES = 1 << 22;

struct Slot {
    bitdial_model model{};
    std::vector<uint8_t> file, cache, clean, widths;  // each of its exact size, for the sanitizer
    uint8_t* memory = nullptr;
    size_t size = 0;
} slots[2];

Settings settings{0x40000000, 2 * SLOT_BYTES, 40, 1, 0x7F, 5, 0, 0, 0, 0};
void* sim;
bitdial_core core{};
unsigned interrupts, writes;
uint64_t calls_until_reset;  // Counts down with each call of a hook, and 0 means that no reset is due.

// A board's reset also stops the refresh of its memory, so the simulated memory is overwritten too.
void reset() {
    sim_reset(sim);
    for (Slot& slot : slots) {
        const std::vector<uint8_t> decayed(slot.size, 0x55);
        if (slot.size) sim_write(sim, (&slot - slots) * SLOT_BYTES, decayed.data(), slot.size);
    }
}

void count_call() {
    if (calls_until_reset && !--calls_until_reset) reset();
}

void synchronize(const void* start, size_t size, bool writing) {
    for (Slot& slot : slots) {
        const size_t offset = uintptr_t(start) - uintptr_t(slot.memory), base = (&slot - slots) * SLOT_BYTES;
        if (offset >= slot.size) continue;
        if (offset + size > slot.size) break;
        for (size_t at = offset / LINE * LINE; at < offset + size; at += LINE) {
            const size_t length = std::min(LINE, slot.size - at);
            if (!writing)
                sim_read(sim, base + at, slot.memory + at, length);
            else if (memcmp(slot.memory + at, &slot.clean[at], length))
                sim_write(sim, base + at, slot.memory + at, length);
            memcpy(&slot.clean[at], slot.memory + at, length);
        }
        return;
    }
    abort();
}

uint32_t read_register(void*, uint32_t offset) {
    count_call();
    const int64_t value = sim_access(sim, 0, offset, 0);
    if (value < 0) abort();
    if (offset == BITDIAL_REG_STATUS && value & BITDIAL_STATUS_DONE)
        for (Slot& slot : slots)
            if (slot.size) synchronize(slot.memory, slot.size, true);
    return value;
}

void write_register(void*, uint32_t offset, uint32_t value) {
    count_call();
    ++writes;
    const bool starts = offset == BITDIAL_REG_CONTROL && value == BITDIAL_CONTROL_START;
    // With SIZE set and BASE cleared, the core could write to memory that is not the driver's.
    if (starts && sim_access(sim, 0, BITDIAL_REG_SIZE, 0) && !sim_access(sim, 0, BITDIAL_REG_BASE, 0))
        abort();
    if (sim_access(sim, 1, offset, value) < 0) abort();
}

void idle(void*) {
    if (!sim_run(sim, core.interrupts ? 20000 : 500)) return;
    ++interrupts;
    bitdial_interrupt(&core);
    if (sim_run(sim, 4)) abort();  // The handler would be entered for ever.
}

template <class Item>
std::vector<Item> read_file(const std::string& path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    std::vector<Item> items(size_t(file.tellg()) / sizeof(Item));
    file.seekg(0).read(reinterpret_cast<char*>(items.data()), items.size() * sizeof(Item));
    return items;
}

template <class Item, class Reader>
int read_output(Reader reader, Slot& slot, unsigned index, unsigned sample, size_t count, std::string path) {
    std::vector<Item> items(count);
    const int result = reader(&slot.model, index, sample, items.data(), count);
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<char*>(items.data()), count * sizeof(Item));
    return result;
}

template <class Item, class Writer>
int write_input(Writer writer, Slot& slot, unsigned index, unsigned sample, std::string path) {
    const auto items = read_file<Item>(path);
    return writer(&slot.model, index, sample, items.data(), items.size());
}

// With `shift` at 0 the memory stands alone. Otherwise it starts that far into the file.
void provide(Slot& slot, size_t size, size_t shift) {
    std::vector<uint8_t>(size, 0xA5).swap(slot.cache);
    if (shift) slot.file.resize(std::max(slot.file.size(), shift + size), 0xA5);
    slot.memory = shift ? &slot.file[shift] : slot.cache.data();
    slot.size = size;
    slot.clean.resize(size);
    for (size_t at = 0; at < size; ++at) slot.clean[at] = ~slot.memory[at] ^ at * at >> 3;
}

int execute(const std::string& command, Slot& slot, const uint64_t* n, const std::string& path) {
    const uint64_t address = settings.base + (&slot - slots) * SLOT_BYTES;
    if (command == "load") {
        slot.file = read_file<uint8_t>(path);
        provide(slot, n[0], n[2]);
        return bitdial_load(&slot.model, &core, slot.file.data(), slot.file.size(), slot.memory, slot.size,
                            address + n[1]);
    }
    if (command == "data_offset") return bitdial_data_offset(slot.file.data(), slot.file.size());
    if (command == "untouched")
        return std::count(slot.cache.begin(), slot.cache.end(), 0xA5) == long(slot.size);
    if (command == "bits") return bitdial_set_bits(&slot.model, n[0]);
    if (command == "widths") {
        slot.widths = read_file<uint8_t>(path);
        return bitdial_set_widths(&slot.model, slot.widths.data(), slot.widths.size());
    }
    if (command == "write_codes") return write_input<int8_t>(bitdial_write_codes, slot, n[0], n[1], path);
    if (command == "write_codes16")
        return write_input<int16_t>(bitdial_write_codes16, slot, n[0], n[1], path);
    if (command == "write_arguments") {
        const auto both = read_file<int32_t>(path);
        return text_write_arguments(&slot.model, n[0], both.data(), both.data() + TEXT_ARGUMENT_0_ELEMENTS);
    }
    if (command == "write_floats") return write_input<float>(bitdial_write_floats, slot, n[0], n[1], path);
    if (command == "read_codes")
        return read_output<int32_t>(bitdial_read_codes, slot, n[0], n[1], n[2], path);
    if (command == "read_floats")
        return read_output<float>(bitdial_read_floats, slot, n[0], n[1], n[2], path);
    if (command == "run") return bitdial_run(&slot.model);
    if (command == "start") return bitdial_start(&slot.model);
    if (command == "poll") return bitdial_poll(&core);
    if (command == "stop") return bitdial_stop(&core);
    if (command == "cycles") return slot.model.cycles;
    if (command == "interrupts") return interrupts;
    if (command == "writes") return writes;
    if (command == "reset_is_due") return calls_until_reset > 0;
    if (command == "register") return read_register(nullptr, n[0]);
    if (command == "example_open") {
        provide(slot, n[0], 0);
        return classifier_open(&core, slot.memory, address);
    }
    if (command == "example_classify") {
        unsigned best = 0;
        const int result = classify(read_file<float>(path).data(), n[0], &best);
        return result ? -result : int(best);
    }
    if (command == "wait") sim_run(sim, n[0]);
    else if (command == "reset") reset();
    else if (command == "reset_at_call") calls_until_reset = n[0];
    else if (command == "forget") core.running = nullptr;
    else if (command == "timeout") core.timeout = n[0];
    else if (command == "use_interrupts") core.interrupts = n[0];
    else if (command == "freeze") settings.frozen = n[0];
    else if (command == "fail") settings.faulty_start = n[0], settings.faulty_stop = n[1];
    else abort();
    return 0;
}

}  // namespace

int main() {
    sim = sim_open(&settings, "");
    core.read = read_register;
    core.write = write_register;
    core.flush = [](void*, const void* start, size_t size) { count_call(), synchronize(start, size, true); };
    core.invalidate = [](void*, void* start, size_t size) { count_call(), synchronize(start, size, false); };
    core.now = [](void*) { return uint32_t(sim_cycles(sim) - 1000); };  // It wraps during the first run.
    core.timeout = 2000000;
    core.idle = idle;

    std::string command, path;
    uint64_t slot, numbers[3];
    while (std::cin >> command >> slot >> numbers[0] >> numbers[1] >> numbers[2] >> path) {
        const int result = execute(command, slots[slot], numbers, path);
        if (*sim_violation(sim)) abort();
        const bitdial_failure& failure = core.failure;
        std::cout << result << ' ' << failure.found << ' ' << failure.expected << ' ' << failure.fault << ' '
                  << failure.offset << ' ' << failure.computes << ' ' << (failure.what ? failure.what : "-")
                  << std::endl;
    }
    sim_close(sim);
}
