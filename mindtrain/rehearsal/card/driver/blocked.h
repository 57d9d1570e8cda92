// Keeping MindSpore's dispatch threads from spinning while the rank waits for its card.
//
// They wait for each other in bare loops, which suits a server with cores to spare. Here they would take those cores
// from the very work that they wait for. The loops call nothing that could be replaced, so a timer interrupts them.
#pragma once
#include <signal.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <mutex>

// A thread holds one of these for as long as it waits for the server.
class Blocked {
 public:
  Blocked() {
    static const auto earlier_handler = signal(SIGVTALRM, rest);
    count(1);
  }

  ~Blocked() { count(-1); }

 private:
  static inline std::atomic<int> threads_{0};

  // This timer counts processor time, and its signal goes to the thread that is using it.
  static void count(int change) {
    static std::mutex counting;
    std::lock_guard<std::mutex> lock(counting);
    timeval period{0, (threads_ += change) ? 1000 : 0};
    itimerval timer{period, period};
    setitimer(ITIMER_VIRTUAL, &timer, nullptr);
  }

  // The rest is bounded, because the signal may have caught the blocked thread itself, or one that it needs.
  static void rest(int) {
    int earlier_error = errno;
    char name[16] = {};
    prctl(PR_GET_NAME, name);
    if (strstr(name, "_queue") || strstr(name, "ActorThread"))
      for (int naps = 0; threads_ && naps < 50; naps++) usleep(2000);
    errno = earlier_error;
  }
};
