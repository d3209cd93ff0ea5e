/* Times an MPI on the work of `rankwire bench`, by the same method.
 *
 * Usage: peer CASE BYTES [CASE BYTES]...   Prints the microseconds per operation, one line for each pair. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, RUNS = 5, DATA = 1, DONE = 2 };
static const double LEAST_SECONDS = 0.015;

static int rank, ranks, bytes;
static char *outgoing, *incoming;
static MPI_Request *requests;
/* A block of `bytes` for each rank, for the calls that take variable sizes. */
static int *counts, *starts;

static void latency(void) {
  for (int turn = 0; turn < 2 && rank < 2; turn++) {
    if (turn == rank)
      MPI_Send(outgoing, bytes, MPI_BYTE, 1 - rank, DATA, MPI_COMM_WORLD);
    else
      MPI_Recv(incoming, bytes, MPI_BYTE, 1 - rank, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
}

static void window(void) {
  if (rank == 0) {
    for (size_t at = 0; at < WINDOW; at++)
      MPI_Isend(outgoing + at * bytes, bytes, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, &requests[at]);
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    MPI_Recv(NULL, 0, MPI_BYTE, 1, DONE, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  } else if (rank == 1) {
    for (size_t at = 0; at < WINDOW; at++)
      MPI_Irecv(incoming + at * bytes, bytes, MPI_BYTE, 0, DATA, MPI_COMM_WORLD, &requests[at]);
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    MPI_Send(NULL, 0, MPI_BYTE, 0, DONE, MPI_COMM_WORLD);
  }
}

/* Here `bytes` is the depth. */
static void backlog(void) {
  if (rank == 0) {
    for (int tag = 0; tag < bytes; tag++)
      MPI_Isend(outgoing, 8, MPI_BYTE, 1, tag, MPI_COMM_WORLD, &requests[tag]);
    MPI_Waitall(bytes, requests, MPI_STATUSES_IGNORE);
  }
  for (int tag = bytes; rank == 1 && tag-- > 0;)
    MPI_Recv(incoming, 8, MPI_BYTE, 0, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Barrier(MPI_COMM_WORLD);
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void allreduce(void) { MPI_Allreduce(outgoing, incoming, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }

static void alltoall(void) { MPI_Alltoall(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, MPI_COMM_WORLD); }

static void alltoallv(void) {
  MPI_Alltoallv(outgoing, counts, starts, MPI_BYTE, incoming, counts, starts, MPI_BYTE, MPI_COMM_WORLD);
}

static void broadcast(void) { MPI_Bcast(incoming, bytes, MPI_BYTE, 0, MPI_COMM_WORLD); }

static void reduce(void) { MPI_Reduce(outgoing, incoming, bytes / 4, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD); }

static void allreduce_in_place(void) {
  MPI_Allreduce(MPI_IN_PLACE, incoming, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void reduce_scatter(void) {
  MPI_Reduce_scatter_block(outgoing, incoming, (bytes / 4 + ranks - 1) / ranks, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void scan(void) { MPI_Scan(outgoing, incoming, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }

static void exclusive_scan(void) { MPI_Exscan(outgoing, incoming, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }

static void gather(void) { MPI_Gather(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, 0, MPI_COMM_WORLD); }

static void gatherv(void) {
  MPI_Gatherv(outgoing, bytes, MPI_BYTE, incoming, counts, starts, MPI_BYTE, 0, MPI_COMM_WORLD);
}

static void scatter(void) { MPI_Scatter(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, 0, MPI_COMM_WORLD); }

static void scatterv(void) {
  MPI_Scatterv(outgoing, counts, starts, MPI_BYTE, incoming, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
}

static void allgather(void) { MPI_Allgather(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, MPI_COMM_WORLD); }

static void allgatherv(void) {
  MPI_Allgatherv(outgoing, bytes, MPI_BYTE, incoming, counts, starts, MPI_BYTE, MPI_COMM_WORLD);
}

/* Made by a case's first repetition, which is not timed. */
static MPI_Win exposed = MPI_WIN_NULL;
static MPI_Comm ring = MPI_COMM_NULL;

static MPI_Win open_window(void) {
  if (exposed == MPI_WIN_NULL) {
    char *memory;
    MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &exposed);
    memset(memory, 0x3c, bytes);
    MPI_Win_fence(0, exposed);
  }
  return exposed;
}

static void put(void) {
  MPI_Put(outgoing, bytes / 8, MPI_DOUBLE, (rank + 1) % ranks, 0, bytes / 8, MPI_DOUBLE, open_window());
  MPI_Win_fence(0, exposed);
}

static void get(void) {
  MPI_Get(incoming, bytes / 8, MPI_DOUBLE, (rank + 1) % ranks, 0, bytes / 8, MPI_DOUBLE, open_window());
  MPI_Win_fence(0, exposed);
}

static void accumulate(void) {
  MPI_Accumulate(outgoing, bytes / 8, MPI_DOUBLE, (rank + 1) % ranks, 0, bytes / 8, MPI_DOUBLE, MPI_SUM, open_window());
  MPI_Win_fence(0, exposed);
}

static void neighbours(void) {
  if (ring == MPI_COMM_NULL)
    MPI_Cart_create(MPI_COMM_WORLD, 1, &ranks, &(int){1}, 0, &ring);
  MPI_Neighbor_alltoall(outgoing, bytes / 8, MPI_DOUBLE, incoming, bytes / 8, MPI_DOUBLE, ring);
}

/* MPI has no shuffle. The least that stands in for one is to swap the sizes and then the data. */
static void shuffle(void) {
  MPI_Alltoall(MPI_IN_PLACE, 1, MPI_INT, counts, 1, MPI_INT, MPI_COMM_WORLD);
  alltoallv();
}

static void split(void) {
  MPI_Comm half;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
  MPI_Comm_free(&half);
}

struct job {
  const char *name;
  void (*repetition)(void);
  /* How many operations one repetition counts as, and how many messages a buffer holds. */
  int operations, messages;
};

static double time_run(void (*repetition)(void), long repetitions) {
  MPI_Barrier(MPI_COMM_WORLD);
  double seconds = -MPI_Wtime();
  while (repetitions-- > 0)
    repetition();
  seconds += MPI_Wtime();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

static int ascending(const void *left, const void *right) {
  double difference = *(const double *)left - *(const double *)right;
  return (difference > 0) - (difference < 0);
}

static void *filled(size_t size) {
  void *memory = malloc(size);
  if (!memory)
    abort();
  memset(memory, 0x3c, size);
  return memory;
}

static void measure(const struct job *job) {
  size_t size = (size_t)bytes * job->messages + 8 * ranks;
  outgoing = filled(size);
  incoming = filled(size);
  requests = filled((job->operations + 1) * sizeof *requests);
  for (int other = 0; other < ranks; other++) {
    counts[other] = bytes;
    starts[other] = (size_t)other * bytes;
  }
  job->repetition();
  long repetitions = 1;
  while (time_run(job->repetition, repetitions) <= LEAST_SECONDS)
    repetitions *= 4;
  double runs[RUNS];
  for (int run = 0; run < RUNS; run++)
    runs[run] = time_run(job->repetition, repetitions);
  qsort(runs, RUNS, sizeof *runs, ascending);
  if (rank == 0)
    printf("%.6f\n", runs[RUNS / 2] * 1e6 / repetitions / job->operations);
  if (exposed != MPI_WIN_NULL)
    MPI_Win_free(&exposed);
  free(outgoing);
  free(incoming);
  free(requests);
}

/* The application steps, in which a rank writes all that it sends and checks each cache line that it receives. */

enum { RIGHTWARD = 1, LEFTWARD = 2, ELEMENTS_PER_CACHE_LINE = 8, WARM_UP_STEP_COUNT = 2, MIN_STEP_COUNT = 4 };
static const double COMPUTE_SECONDS = 500e-6, MIN_APPLICATION_SECONDS = 0.02;

static long step_index;
static int element_count, block_length;
static double *send_buffer, *receive_buffer;

static double get_value(int source) { return step_index * ranks + source; }

static void fill_block(double *block, size_t length, double value) {
  for (size_t index = 0; index < length; index++)
    block[index] = value;
}

static void check_element(double value, double expected) {
  if (value != expected) {
    fprintf(stderr, "rank %d received %f in step %ld, and expected %f\n", rank, value, step_index, expected);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

/* A block need not be aligned, so the last element can be in a cache line of its own. */
static void check_cache_lines(const double *block, size_t length, double expected) {
  for (size_t index = 0; index < length; index += ELEMENTS_PER_CACHE_LINE)
    check_element(block[index], expected);
  if (length > 0)
    check_element(block[length - 1], expected);
}

static void step_ping_pong(void) {
  for (int source = 0; source < 2 && rank < 2; source++) {
    if (source == rank) {
      fill_block(send_buffer, element_count, get_value(rank));
      MPI_Send(send_buffer, element_count, MPI_DOUBLE, 1 - rank, RIGHTWARD, MPI_COMM_WORLD);
    } else {
      MPI_Recv(receive_buffer, element_count, MPI_DOUBLE, source, RIGHTWARD, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      check_cache_lines(receive_buffer, element_count, get_value(source));
    }
  }
  step_index++;
}

static void step_halo(void) {
  int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
  double *to_right = send_buffer, *to_left = send_buffer + element_count;
  double *from_left = receive_buffer, *from_right = receive_buffer + element_count;
  fill_block(to_right, element_count, get_value(rank));
  fill_block(to_left, element_count, -get_value(rank));
  MPI_Sendrecv(to_right, element_count, MPI_DOUBLE, right, RIGHTWARD, from_left, element_count, MPI_DOUBLE, left,
               RIGHTWARD, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Sendrecv(to_left, element_count, MPI_DOUBLE, left, LEFTWARD, from_right, element_count, MPI_DOUBLE, right,
               LEFTWARD, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  check_cache_lines(from_left, element_count, get_value(left));
  check_cache_lines(from_right, element_count, -get_value(right));
  step_index++;
}

static void step_allreduce(void) {
  fill_block(receive_buffer, element_count, get_value(rank));
  MPI_Allreduce(MPI_IN_PLACE, receive_buffer, element_count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  check_cache_lines(receive_buffer, element_count, step_index * ranks * ranks + (long)ranks * (ranks - 1) / 2);
  step_index++;
}

static void step_uneven_arrival(void) {
  if (step_index % ranks == rank)
    for (double start = MPI_Wtime(); MPI_Wtime() - start < COMPUTE_SECONDS;)
      continue;
  step_allreduce();
}

static void step_broadcast(void) {
  int root = step_index % ranks;
  if (rank == root)
    fill_block(receive_buffer, element_count, get_value(root));
  MPI_Bcast(receive_buffer, element_count, MPI_DOUBLE, root, MPI_COMM_WORLD);
  if (rank != root)
    check_cache_lines(receive_buffer, element_count, get_value(root));
  step_index++;
}

static void step_allgather(void) {
  fill_block(send_buffer, block_length, get_value(rank));
  MPI_Allgather(send_buffer, block_length, MPI_DOUBLE, receive_buffer, block_length, MPI_DOUBLE, MPI_COMM_WORLD);
  for (int source = 0; source < ranks; source++)
    check_cache_lines(receive_buffer + (size_t)source * block_length, block_length, get_value(source));
  step_index++;
}

static void step_alltoallv(void) {
  for (int destination = 0; destination < ranks; destination++)
    fill_block(send_buffer + starts[destination], counts[destination], get_value(rank) * ranks + destination);
  MPI_Alltoallv(send_buffer, counts, starts, MPI_DOUBLE, receive_buffer, counts, starts, MPI_DOUBLE, MPI_COMM_WORLD);
  for (int source = 0; source < ranks; source++)
    check_cache_lines(receive_buffer + starts[source], counts[source], get_value(source) * ranks + rank);
  step_index++;
}

struct application {
  const char *name;
  void (*step)(void);
  /* How many operations one step counts as, and the buffers' lengths in elements. */
  int operation_count, send_length, receive_length;
};

static void time_application(const struct application *application) {
  /* One more element, since `malloc(0)` may return NULL. */
  send_buffer = filled((application->send_length + 1) * sizeof(double));
  receive_buffer = filled((application->receive_length + 1) * sizeof(double));
  for (step_index = 0; step_index < WARM_UP_STEP_COUNT;)
    application->step();
  long step_count = MIN_STEP_COUNT;
  double seconds;
  while ((seconds = time_run(application->step, step_count)) < MIN_APPLICATION_SECONDS) {
    double growth = 1.25 * MIN_APPLICATION_SECONDS / seconds;
    step_count = (long)(step_count * (growth < 30 ? growth : 30)) + 1;
  }
  if (rank == 0)
    printf("%.6f\n", seconds * 1e6 / step_count / application->operation_count);
  free(send_buffer);
  free(receive_buffer);
}

/* Does nothing if `name` is not that of an application step. */
static void run_application(const char *name) {
  element_count = bytes / sizeof(double);
  block_length = (element_count + ranks - 1) / ranks;
  int total_length = 0;
  for (int peer = 0; peer < ranks; peer++) {
    counts[peer] = block_length - block_length * ((rank + peer) % 3) / 4;
    starts[peer] = total_length;
    total_length += counts[peer];
  }
  const struct application applications[] = {
      {"app-ping-pong", step_ping_pong, 2, element_count, element_count},
      {"app-halo", step_halo, 1, 2 * element_count, 2 * element_count},
      {"app-allreduce", step_allreduce, 1, 0, element_count},
      {"app-broadcast", step_broadcast, 1, 0, element_count},
      {"app-allgather", step_allgather, 1, block_length, block_length * ranks},
      {"app-alltoallv", step_alltoallv, 1, total_length, total_length},
      {"app-uneven-arrival", step_uneven_arrival, 1, 0, element_count},
  };
  for (size_t index = 0; index < sizeof applications / sizeof *applications; index++)
    if (strcmp(applications[index].name, name) == 0)
      time_application(&applications[index]);
}

int main(int count, char **arguments) {
  MPI_Init(&count, &arguments);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  counts = filled(ranks * sizeof *counts);
  starts = filled(ranks * sizeof *starts);
  for (int at = 1; at + 1 < count; at += 2) {
    bytes = atoi(arguments[at + 1]);
    const struct job jobs[] = {
        {"latency", latency, 2, 1},
        {"rate", window, WINDOW, WINDOW},
        {"bandwidth", window, WINDOW, WINDOW},
        {"backlog", backlog, bytes, 0},
        {"barrier", barrier, 1, 0},
        {"allreduce", allreduce, 1, 1},
        {"alltoall", alltoall, 1, ranks},
        {"alltoallv", alltoallv, 1, ranks},
        {"broadcast", broadcast, 1, 1},
        {"reduce", reduce, 1, 1},
        {"allreduce-in-place", allreduce_in_place, 1, 1},
        {"reduce-scatter", reduce_scatter, 1, 1},
        {"scan", scan, 1, 1},
        {"exclusive-scan", exclusive_scan, 1, 1},
        {"gather", gather, 1, ranks},
        {"gatherv", gatherv, 1, ranks},
        {"scatter", scatter, 1, ranks},
        {"scatterv", scatterv, 1, ranks},
        {"allgather", allgather, 1, ranks},
        {"allgatherv", allgatherv, 1, ranks},
        {"put", put, 1, 1},
        {"get", get, 1, 1},
        {"accumulate", accumulate, 1, 1},
        {"neighbours", neighbours, 1, 2},
        {"shuffle", shuffle, 1, ranks},
        {"split", split, 1, 0},
    };
    for (size_t job = 0; job < sizeof jobs / sizeof *jobs; job++)
      if (strcmp(jobs[job].name, arguments[at]) == 0)
        measure(&jobs[job]);
    run_application(arguments[at]);
  }
  return MPI_Finalize();
}
