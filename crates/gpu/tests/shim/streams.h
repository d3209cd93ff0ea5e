// Streams and events. Work runs as late as CUDA allows and frees as early, so that a missing dependency shows.
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

struct Stream;

// The first `count` operations of a stream.
struct Prefix {
  Stream *stream = nullptr;
  size_t count = 0;

  bool is_done() const;
  void run() const;
};

struct Operation {
  Prefix dependency;
  std::function<void()> action;
  bool is_eager = false;
};

struct Stream {
  int device;
  std::deque<Operation> queue;
  size_t done_count = 0;

  Prefix get_end() { return {this, done_count + queue.size()}; }

  void run_next() {
    queue.front().dependency.run();
    if (queue.front().action)
      queue.front().action();
    queue.pop_front();
    done_count++;
  }
};

bool Prefix::is_done() const { return !stream || stream->done_count >= count; }

void Prefix::run() const {
  while (!is_done())
    stream->run_next();
}

struct Event {
  int device;
  Prefix work;
  int query_count = 0;
};

std::vector<Stream *> streams;

void run_eager_operations() {
  for (Stream *stream : streams)
    while (!stream->queue.empty() && stream->queue.front().is_eager && stream->queue.front().dependency.is_done())
      stream->run_next();
}
