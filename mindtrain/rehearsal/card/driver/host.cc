// Loaded before everything else, so that MindSpore takes a small machine for an Ascend server.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

// The command that the cards' server has started must not outlive it, even before it has opened a card.
__attribute__((constructor)) static void end_with_the_server() {
  int server;
  const char *address = getenv("MINDTRAIN_CARDS");
  if (address && sscanf(address, "/proc/%d/", &server) == 1 && server == getppid()) prctl(PR_SET_PDEATHSIG, SIGKILL);
}

// With fewer than 28 cores MindSpore starts fewer dispatch threads, and then runs graphs by another route altogether.
unsigned cores() asm("_ZNSt6thread20hardware_concurrencyEv");
unsigned cores() { return 8; }

// These are a server's five dispatch threads, without its 25 threads for CPU kernels.
void count_threads(size_t *dispatching, size_t *all) asm("_ZN9mindspore7runtime17ComputeThreadNumsEPmS1_");
void count_threads(size_t *dispatching, size_t *all) { *dispatching = 5, *all = 6; }

// Idle threads spin on this, which would starve the ranks that have work. The longer one spins, the longer it sleeps.
extern "C" int sched_yield() {
  static thread_local long woke_at, pause;
  auto now = [] {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
  };
  bool has_worked = now() - woke_at > 30;
  pause = has_worked ? 100 : pause < 10000 ? pause + pause / 4 + 1 : pause;
  usleep(pause);
  woke_at = now();
  return 0;
}

// A thread calls this in a loop. The dry run's own version returns at once, which keeps a whole core busy.
int await_report(int) asm("_ZN9mindspore6device6ascend27SimuFuncIaclrtProcessReportIiEET_i");
int await_report(int) { return usleep(20000), 0; }
