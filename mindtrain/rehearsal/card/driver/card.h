// One process's connection to its virtual card. The driver computes nothing: it queues work for server.py.
// The card's memory is a sparse, nameless file that both sides map. Its first page holds what the server reports.
#pragma once
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>

#include "blocked.h"
#include "json.h"

using Lock = std::lock_guard<std::mutex>;
using Stream = uint64_t;  // Streams are numbered, and 0 is the default one.

// CANN's own error codes.
constexpr int kInvalidArgument = 100000, kReportTimeout = 107012, kOutOfMemory = 207001, kQueueEmpty = 207013;
constexpr int kKernelFailed = 507015;

inline const char *setting(const char *name, const char *otherwise) { return getenv(name) ? getenv(name) : otherwise; }

// MindSpore's dry run loads this library too, with no card behind it.
inline bool has_cards() {
  static const bool has = getenv("MINDTRAIN_CARDS");
  return has;
}

inline size_t item_size(int dtype) {
  switch (dtype) {
    case 2: case 4: case 12: return 1;            // int8, uint8, bool
    case 1: case 6: case 7: case 27: return 2;    // float16, int16, uint16, bfloat16
    case 9: case 10: case 11: case 16: return 8;  // int64, uint64, float64, complex64
    case 17: return 16;                           // complex128
    default: return 4;
  }
}

class Card {
 public:
  static constexpr uint64_t kAddressSpace = 1ull << 39, kPage = 2 << 20, kAlignment = 1 << 30, kSlots = 1024;

  struct Status {  // streams.py has the same layout.
    std::atomic<uint64_t> failed, done[kSlots], batches_taken[kSlots];
    char message[4096];
  };

  Status *status;
  std::atomic<uint64_t> streams{1}, channels{0};

  Card() {
    int file = memfd_create("mindtrain-card", MFD_CLOEXEC);
    if (file < 0 || fchmod(file, 0600) || ftruncate(file, kAddressSpace)) die("make its memory");
    // MindSpore wants the addresses that it reserves to be aligned.
    void *room = mmap(nullptr, kAddressSpace + kAlignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) die("reserve its addresses");
    base_ = reinterpret_cast<char *>((uint64_t(room) / kAlignment + 1) * kAlignment);
    if (mmap(base_, kAddressSpace, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
      die("map its memory");
    madvise(base_, kAddressSpace, MADV_DONTDUMP);
    status = reinterpret_cast<Status *>(base_);
    if (has_cards()) connect_to_server(file);
  }

  bool holds(const void *address) const { return uint64_t(static_cast<const char *>(address) - base_) < kAddressSpace; }

  // Returns null once the addresses have run out. They are never used twice.
  void *reserve(size_t size) {
    uint64_t start = top_.fetch_add((size + kPage - 1) / kPage * kPage);
    return start + size <= kAddressSpace ? base_ + start : nullptr;
  }

  void tell(const std::vector<string> &items, const void *blob = nullptr, size_t size = 0) {
    Lock lock(sending_);
    send_frame(items, blob, size);
  }

  // Returns the task's ticket: the number of tasks that the stream has been given.
  uint64_t queue(Stream stream, const char *kind, std::vector<string> items, const void *blob = nullptr, size_t size = 0) {
    if (!has_cards()) return 0;
    items.insert(items.begin(), {json::text("task"), json::number(stream), json::text(kind)});
    Lock lock(sending_);
    send_frame(items, blob, size);
    return ++issued_[stream];
  }

  uint64_t last_ticket(Stream stream) const { return issued_[stream]; }
  bool reached(Stream stream, uint64_t ticket) const { return status->done[stream] >= ticket || status->failed; }

  int wait(Stream stream, uint64_t ticket) {
    if (!reached(stream, ticket)) {
      tell({json::text("wait"), json::number(stream), json::number(ticket)});
      Blocked blocked;
      std::unique_lock<std::mutex> lock(waking_);
      woken_.wait(lock, [&] { return reached(stream, ticket); });
    }
    return status->failed ? kKernelFailed : 0;
  }

  int drain(Stream stream) { return wait(stream, last_ticket(stream)); }

 private:
  static inline int socket_ = -1;
  char *base_;
  std::atomic<uint64_t> top_{kPage}, issued_[kSlots] = {};
  std::mutex sending_, waking_;
  std::condition_variable woken_;

  [[noreturn]] static void die(const char *what) {
    fprintf(stderr, "error: the virtual card cannot %s: %m.\n", what);
    _exit(1);
  }

  void connect_to_server(int memory) {
    sockaddr_un address{AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("MINDTRAIN_CARDS"));
    socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(socket_, reinterpret_cast<sockaddr *>(&address), sizeof address)) die("reach its server");
    // A forked helper that kept the socket would hide this process's end from the server.
    pthread_atfork(nullptr, nullptr, [] { close(socket_), socket_ = -1; });
    tell({json::text("hello"), json::number(memory), json::number(base_), json::text(setting("RANK_ID", "0"))});
    std::thread([this] { listen(); }).detach();
  }

  // The server sends a byte when a wait is over. If it has been killed, the rank must not outlive it.
  void listen() {
    char news[64];
    for (ssize_t got; (got = recv(socket_, news, sizeof news, 0)) > 0 || (got < 0 && errno == EINTR);) {
      Lock lock(waking_);
      woken_.notify_all();
    }
    errno = ECONNRESET;
    die("reach its server");
  }

  void send_frame(const std::vector<string> &items, const void *blob, size_t size) {
    if (!has_cards()) return;
    string body = json::array(items);
    uint64_t sizes[2] = {body.size(), size};
    body.insert(0, reinterpret_cast<char *>(sizes), sizeof sizes);
    send_all(body.data(), body.size());
    send_all(static_cast<const char *>(blob), size);
  }

  void send_all(const char *data, size_t size) {
    while (size) {
      ssize_t sent = send(socket_, data, size, MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent < 0 && errno == EAGAIN) {
        Blocked blocked;
        sent = send(socket_, data, size, MSG_NOSIGNAL);
      }
      if (sent < 0 && errno != EINTR) die("reach its server");
      if (sent > 0) data += sent, size -= sent;
    }
  }
};

// It is never destroyed, because MindSpore's own destructors still use it as the process ends.
inline Card &card() {
  static Card *the_card = new Card;
  return *the_card;
}
