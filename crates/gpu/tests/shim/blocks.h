// Runs a kernel on the calling thread: one block after another, and a block's threads as fibers.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <ucontext.h>
#include <vector>

constexpr size_t STACK = 64 << 10;

using Entry = void (*)(const ShimThread *, void **);

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK]};
  bool done;
};

// The block that this host thread is running.
thread_local struct Block {
  Entry entry;
  void **args;
  ShimThread thread;
  std::vector<Fiber> fibers;
  ucontext_t scheduler;
  unsigned running, size;
  bool progress;
  Barrier all, warps[32];
  uint64_t slots[32][32];
} block;

void wait(Barrier &barrier, unsigned parties) {
  block.progress = true;
  unsigned generation = barrier.generation;
  if (++barrier.arrived == parties)
    barrier = {0, generation + 1};
  while (barrier.generation == generation)
    swapcontext(&block.fibers[block.running].context, &block.scheduler);
}

void run_fiber() {
  block.entry(&block.thread, block.args);
  block.progress = block.fibers[block.running].done = true;
}

uint3 position(size_t index, uint3 shape) {
  return {unsigned(index % shape.x), unsigned(index / shape.x % shape.y), unsigned(index / shape.x / shape.y)};
}

void run_block() {
  for (unsigned i = 0; i < block.size; i++) {
    Fiber &fiber = block.fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack.get();
    fiber.context.uc_stack.ss_size = STACK;
    fiber.context.uc_link = &block.scheduler;
    makecontext(&fiber.context, run_fiber, 0);
    fiber.done = false;
  }
  // The order changes at every pass, so that a missing barrier shows whichever way the data flows.
  for (unsigned left = block.size, pass = 0; left; pass++) {
    block.progress = false;
    for (unsigned n = 0; n < block.size; n++) {
      unsigned i = block.running = pass % 2 ? n : block.size - 1 - n;
      if (block.fibers[i].done)
        continue;
      block.thread.thread = position(i, block.thread.threads);
      block.thread.warp_slots = block.slots[i / 32];
      swapcontext(&block.scheduler, &block.fibers[i].context);
      left -= block.fibers[i].done;
    }
    if (!block.progress) {
      fputs("some threads wait at a barrier that others never reach\n", stderr);
      abort();
    }
  }
}

void run_kernel(Entry entry, uint3 blocks, uint3 threads, void **args) {
  block.size = threads.x * threads.y * threads.z;
  block.entry = entry;
  block.args = args;
  block.fibers.resize(std::max<size_t>(block.size, block.fibers.size()));
  block.thread.threads = threads;
  block.thread.blocks = blocks;
  block.thread.sync_warp = [] { wait(block.warps[block.running / 32], 32); };
  block.thread.sync_block = [] { wait(block.all, block.size); };
  for (size_t i = 0; i < size_t(blocks.x) * blocks.y * blocks.z; i++) {
    block.thread.block = position(i, blocks);
    run_block();
  }
}
