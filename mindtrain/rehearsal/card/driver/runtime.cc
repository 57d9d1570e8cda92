// CANN's runtime: devices, memory, streams, events and callbacks.
#include <algorithm>
#include <deque>

#include "card.h"

namespace {
struct Event {
  Stream stream = 0;
  uint64_t ticket = 0;
};

struct Callback {
  Event after;
  void (*function)(void *);
  void *data;
};

std::atomic<int> device_id{0};
std::atomic<size_t> bytes_in_use{0};
std::mutex callbacks_lock;
auto &callbacks = *new std::deque<Callback>;
}  // namespace

extern "C" {
const char *aclrtGetSocName() { return setting("MINDTRAIN_CARD_CHIP", ""); }
const char *aclGetRecentErrMsg() { return card().status->message; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = atoi(setting("MINDTRAIN_CARD_COUNT", "0")), 0; }
int aclrtSetDevice(int id) { return device_id = id, 0; }
int aclrtGetDevice(int *id) { return *id = device_id, 0; }
int aclrtGetRunMode(int *mode) { return *mode = 1, 0; }  // The program runs on the host.
int aclrtCreateContext(void **context, int) { return *context = &device_id, 0; }
int aclrtGetCurrentContext(void **context) { return *context = &device_id, 0; }

int aclrtSetDeviceSatMode(int mode) {
  card().tell({json::text("saturation"), mode == 0 ? "true" : "false"});
  return 0;
}

int aclrtGetMemInfo(int, size_t *free, size_t *total) {
  *total = atol(setting("MINDTRAIN_CARD_MIB", "0")) << 20;
  *free = *total - std::min<size_t>(*total, bytes_in_use);
  return 0;
}

int aclrtMalloc(void **address, size_t size, int) { return (*address = card().reserve(size)) ? 0 : kOutOfMemory; }
int aclrtMallocAlign32(void **address, size_t size, int) { return aclrtMalloc(address, size, 0); }
int aclrtReserveMemAddress(void **address, size_t size, size_t, void *, uint64_t) { return aclrtMalloc(address, size, 0); }

int aclrtMallocPhysical(size_t **handle, size_t size, const void *, uint64_t) {
  *handle = new size_t(size);
  bytes_in_use += size;
  return 0;
}

int aclrtFreePhysical(size_t *handle) {
  bytes_in_use -= *handle;
  delete handle;
  return 0;
}

// A card's memory is not zeroed. These bytes are NaNs in every float, so a read of what was never written shows.
int aclrtMapMem(void *address, size_t size, size_t, void *, uint64_t) { return memset(address, 0xff, size), 0; }
void *aclrtAllocatorCreateDesc() { return &device_id; }  // The kernels here need no workspace.
// A card reaches pinned memory by itself, so a copy to or from it happens in its stream's turn, and may be raced.
int aclrtMallocHost(void **address, size_t size) { return aclrtMalloc(address, size, 0); }
int aclrtFreeHost(void *) { return 0; }

// As on a card, these two wait for no stream.
int aclrtMemset(void *address, size_t, int value, size_t size) { return memset(address, value, size), 0; }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int) {
  if (size > room) return kInvalidArgument;
  memmove(to, from, size);
  return 0;
}

int aclrtMemsetAsync(void *address, size_t, int value, size_t size, Stream stream) {
  card().queue(stream, "fill", {json::number(address), json::number(value), json::number(size)});
  return 0;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind, Stream stream) {
  if (size > room) return kInvalidArgument;
  if (!card().holds(to)) {  // The server cannot write to this process's own memory.
    int status = card().drain(stream);
    return status ? status : aclrtMemcpy(to, room, from, size, kind);
  }
  if (card().holds(from)) card().queue(stream, "copy", {json::number(to), json::number(from), json::number(size)});
  else card().queue(stream, "upload", {json::number(to)}, from, size);
  return 0;
}

int aclrtCreateStream(Stream *stream) { return (*stream = card().streams++) < Card::kSlots ? 0 : kOutOfMemory; }
int aclrtCreateStreamWithConfig(Stream *stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }
int aclrtSynchronizeStream(Stream stream) { return card().drain(stream); }
int aclrtSynchronizeStreamWithTimeout(Stream stream, int) { return card().drain(stream); }
int aclrtStreamQuery(Stream stream, int *is_busy) { return *is_busy = !card().reached(stream, card().last_ticket(stream)), 0; }

int aclrtSynchronizeDeviceWithTimeout(int) {
  int status = 0;
  for (Stream stream = 0; stream < card().streams; stream++) status |= card().drain(stream);
  return status;
}

// An event is a place in a stream.
int aclrtCreateEvent(Event **event) { return *event = new Event, 0; }
int aclrtCreateEventWithFlag(Event **event, uint32_t) { return aclrtCreateEvent(event); }
int aclrtCreateEventExWithFlag(Event **event, uint32_t) { return aclrtCreateEvent(event); }
int aclrtDestroyEvent(Event *event) { return delete event, 0; }
int aclrtRecordEvent(Event *event, Stream stream) { return *event = {stream, card().last_ticket(stream)}, 0; }
int aclrtSynchronizeEvent(Event *event) { return card().wait(event->stream, event->ticket); }
int aclrtQueryEventStatus(Event *event, int *is_done) { return *is_done = card().reached(event->stream, event->ticket), 0; }
int aclrtEventElapsedTime(float *milliseconds, Event *, Event *) { return *milliseconds = 0, 0; }

int aclrtStreamWaitEvent(Stream stream, Event *event) {
  card().queue(stream, "event", {json::number(event->stream), json::number(event->ticket)});
  return 0;
}

int aclrtLaunchCallback(void (*function)(void *), void *data, int, Stream stream) {
  Lock lock(callbacks_lock);
  callbacks.push_back({{stream, card().last_ticket(stream)}, function, data});
  return 0;
}

// One of MindSpore's threads calls this in a loop.
int aclrtProcessReport(int) {
  std::unique_lock<std::mutex> lock(callbacks_lock);
  auto is_due = [](const Callback &each) { return card().reached(each.after.stream, each.after.ticket); };
  auto found = std::find_if(callbacks.begin(), callbacks.end(), is_due);
  if (found == callbacks.end()) {
    lock.unlock();
    usleep(20000);
    return kReportTimeout;
  }
  Callback due = *found;
  callbacks.erase(found);
  lock.unlock();
  due.function(due.data);
  return 0;
}
}
