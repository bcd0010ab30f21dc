// Runs a launch on the CPU. Each thread of a threadgroup is a fiber, which runs until it must wait for others.
// `emulator.rs` writes `shaders.h`: the shaders' own text, and the lists KERNELS, DEQUANTIZERS and WORD_DOTS.

// A checked `longjmp` refuses to change stacks.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "metal.h"

namespace shaders {
// Metal compiles a kernel once for each dequantizer. A pointer keeps this build short.
struct Row;
static thread_local void (*chosen_dequantizer)(Row, uint, float*);
static thread_local float (*chosen_dot)(Row, uint, float*);
#define DECODE chosen_dequantizer
#define DOT_RUN chosen_dot
#include "shaders.h"
}

struct Binding {
    char* start;
    size_t bytes;
};

namespace emulator {

enum class State { Ready, AtLanes, AtBarrier, Done };

const size_t STACK_BYTES = 1 << 16;
const size_t SHARED_BYTES = 32768;

struct Fiber {
    jmp_buf place;
    std::unique_ptr<char[]> stack;
    State state;
    double value;
};

struct Machine {
    Fiber fibers[WIDE];
    jmp_buf scheduler;
    unsigned member;
    shaders::uint3 group;
    std::function<void()> body;
    double (*combine)(double, double);
    std::map<int, std::vector<float>> shared;
    const char* fault;
};

static thread_local Machine* machine;

void fault(const char* what) {
    if (!machine->fault) machine->fault = what;
}

unsigned lane() {
    return machine->member % LANES;
}

__attribute__((noinline)) static void pause(State state) {
    Fiber& fiber = machine->fibers[machine->member];
    fiber.state = state;
    if (!_setjmp(fiber.place)) _longjmp(machine->scheduler, 1);
}

void barrier() {
    pause(State::AtBarrier);
}

double across_lanes(double value, double (*combine)(double, double)) {
    machine->fibers[machine->member].value = value;
    machine->combine = combine;
    pause(State::AtLanes);
    return machine->fibers[machine->member].value;
}

float* shared_floats(int name, unsigned count) {
    std::vector<float>& array = machine->shared[name];
    if (array.empty()) {
        array.assign(count, NAN);
        size_t bytes = 0;
        for (auto& each : machine->shared) bytes += each.second.size() * sizeof(float);
        if (bytes > SHARED_BYTES) fault("it takes too much threadgroup memory");
    }
    return array.data();
}

static void live() {
    for (;;) {
        machine->body();
        pause(State::Done);
    }
}

// Only a fiber's start goes through `ucontext`, which costs system calls.
__attribute__((noinline)) static void resume(unsigned member) {
    machine->member = member;
    if (_setjmp(machine->scheduler)) return;
    Fiber& fiber = machine->fibers[member];
    if (fiber.stack) _longjmp(fiber.place, 1);
    fiber.stack.reset(new char[STACK_BYTES]);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack.get();
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    setcontext(&context);
}

// Runs one SIMD-group to its next barrier, or to its end.
static State run_lanes(unsigned first, bool backwards) {
    Fiber* lanes = machine->fibers + first;
    for (;;) {
        for (unsigned i = 0; i < LANES; i++) resume(first + (backwards ? LANES - 1 - i : i));
        for (unsigned i = 1; i < LANES; i++) {
            if (lanes[i].state != lanes[0].state) fault("some lanes skip a barrier or a SIMD-group operation");
        }
        if (machine->fault || lanes[0].state != State::AtLanes) return lanes[0].state;
        double all = lanes[0].value;
        for (unsigned i = 1; i < LANES; i++) all = machine->combine(all, lanes[i].value);
        for (unsigned i = 0; i < LANES; i++) lanes[i].value = all;
    }
}

// Every other threadgroup runs its threads backwards, so that a missing barrier shows whichever thread writes first.
static void run_threadgroup(unsigned threads, bool backwards) {
    machine->shared.clear();
    State state = State::Ready;
    while (state != State::Done && !machine->fault) {
        for (unsigned first = 0; first < threads && !machine->fault; first += LANES) {
            State reached = run_lanes(backwards ? threads - LANES - first : first, backwards);
            if (first > 0 && reached != state) fault("some SIMD-groups skip a barrier");
            state = reached;
        }
    }
}

// A kernel's argument from its binding. `place` counts back from the last argument, and the last four are POSITION.
template <class T>
struct Argument;

template <class T>
struct Argument<Checked<T>> {
    static Checked<T> from(const Binding* binding, size_t) {
        return {reinterpret_cast<T*>(binding->start), int64_t(binding->bytes / sizeof(T)), 0};
    }
};

template <class T>
struct Argument<const T&> {
    static const T& from(const Binding* binding, size_t) {
        static const T spare{};
        if (binding->bytes == sizeof(T)) return *reinterpret_cast<const T*>(binding->start);
        fault("an argument struct has the wrong size");
        return spare;
    }
};

template <>
struct Argument<shaders::uint3> {
    static shaders::uint3 from(const Binding*, size_t) { return machine->group; }
};

template <>
struct Argument<unsigned> {
    static unsigned from(const Binding*, size_t place) {
        return place == 2 ? machine->member : place == 1 ? machine->member / LANES : lane();
    }
};

template <class... Arguments, size_t... INDEX>
void call(void (*function)(Arguments...), const Binding* bindings, std::index_sequence<INDEX...>) {
    function(Argument<Arguments>::from(bindings + INDEX, sizeof...(INDEX) - 1 - INDEX)...);
}

template <class... Arguments>
void bind(void (*function)(Arguments...), const Binding* bindings, size_t count) {
    if (count + 4 != sizeof...(Arguments)) fault("the bindings are not as many as the arguments");
    machine->body = [=] { call(function, bindings, std::index_sequence_for<Arguments...>()); };
}

}

// Runs a launch, and returns its first fault, or null.
extern "C" const char* emulate(const char* kernel_name, const char* dequantizer_name, const char* dot_name,
                               const Binding* bindings, size_t count, const size_t* groups, size_t threads) {
    using namespace emulator;
    static thread_local std::unique_ptr<Machine> owner;
    // After a fault, the fibers are stuck in the middle of a kernel, so they are made anew.
    if (!owner || owner->fault) owner.reset(new Machine());
    machine = owner.get();

    machine->body = nullptr;
    shaders::chosen_dequantizer = nullptr;
    shaders::chosen_dot = *dot_name ? nullptr : shaders::dot_decoded;
#define FIND_KERNEL(name) if (!std::strcmp(kernel_name, #name)) bind(shaders::name, bindings, count);
#define FIND_DECODER(name) if (!std::strcmp(dequantizer_name, #name)) shaders::chosen_dequantizer = shaders::name;
#define FIND_DOT(name) if (!std::strcmp(dot_name, #name)) shaders::chosen_dot = shaders::name;
    KERNELS(FIND_KERNEL)
    DEQUANTIZERS(FIND_DECODER)
    WORD_DOTS(FIND_DOT)
    bool has_functions = shaders::chosen_dot && (shaders::chosen_dequantizer || !*dequantizer_name);
    if (!machine->body || !has_functions) fault("there is no such kernel");
    if (threads % LANES != 0 || threads > WIDE) fault("the threadgroup has an odd size");

    for (size_t index = 0; index < groups[0] * groups[1] * groups[2] && !machine->fault; index++) {
        machine->group = {unsigned(index % groups[0]), unsigned(index / groups[0] % groups[1]),
                          unsigned(index / groups[0] / groups[1])};
        run_threadgroup(unsigned(threads), index % 2 == 1);
    }
    return machine->fault;
}
