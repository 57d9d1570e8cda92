// HCCL. MindSpore hands the root's text to a group's other members, so that text names the communicator.
#include <map>

#include "card.h"

namespace {
struct Communicator {
  string name;
  uint32_t rank, size;
};

constexpr int kHcclInternalError = 4;

int collective(const char *kind, const Communicator *comm, Stream stream, std::map<string, string> call) {
  call.insert({{"comm", json::text(comm->name)}, {"rank", json::number(comm->rank)}, {"size", json::number(comm->size)}});
  card().queue(stream, "hccl", {json::text(kind), json::object(call)});
  return 0;
}
}  // namespace

#define VALUE(name) {#name, json::number(name)}
#define PER_MEMBER(name) {#name, json::list(name, comm->size)}

extern "C" {
int HcclGetRootInfo(char *root) {
  static std::atomic<int> count{0};
  sprintf(root, "%d.%d", getpid(), count++);
  return 0;
}

// This must wait for every member, as HCCL does: once it returns on the root, MindSpore withdraws the root's text.
int HcclCommInitRootInfo(uint32_t size, const char *root, uint32_t rank, Communicator **comm) {
  Stream own_stream = card().streams++;
  if (own_stream >= Card::kSlots) return kHcclInternalError;
  *comm = new Communicator{root, rank, size};
  collective("CommInit", *comm, own_stream, {});
  return card().drain(own_stream) ? kHcclInternalError : 0;
}

int HcclCommInitRootInfoConfig(uint32_t size, const char *root, uint32_t rank, const void *, Communicator **comm) {
  return HcclCommInitRootInfo(size, root, rank, comm);
}

int HcclGetCommName(Communicator *comm, char *name) { return strcpy(name, comm->name.c_str()), 0; }
int HcclGetRankId(Communicator *comm, uint32_t *rank) { return *rank = comm->rank, 0; }
int HcclGetRankSize(Communicator *comm, uint32_t *size) { return *size = comm->size, 0; }
int HcclGetCommAsyncError(Communicator *, int *error) { return *error = 0, 0; }
const char *HcclGetErrorString(int) { return card().status->message; }

int HcclBarrier(Communicator *comm, Stream stream) { return collective("Barrier", comm, stream, {}); }

int HcclAllReduce(void *src, void *dst, uint64_t count, int type, int op, Communicator *comm, Stream stream) {
  return collective("AllReduce", comm, stream, {VALUE(src), VALUE(dst), VALUE(count), VALUE(type), VALUE(op)});
}

int HcclReduceScatter(void *src, void *dst, uint64_t count, int type, int op, Communicator *comm, Stream stream) {
  return collective("ReduceScatter", comm, stream, {VALUE(src), VALUE(dst), VALUE(count), VALUE(type), VALUE(op)});
}

int HcclAllGather(void *src, void *dst, uint64_t count, int type, Communicator *comm, Stream stream) {
  return collective("AllGather", comm, stream, {VALUE(src), VALUE(dst), VALUE(count), VALUE(type)});
}

int HcclBroadcast(void *dst, uint64_t count, int type, uint32_t root, Communicator *comm, Stream stream) {
  return collective("Broadcast", comm, stream, {VALUE(dst), VALUE(count), VALUE(type), VALUE(root)});
}

int HcclSend(void *src, uint64_t count, int type, uint32_t peer, Communicator *comm, Stream stream) {
  return collective("Send", comm, stream, {VALUE(src), VALUE(count), VALUE(type), VALUE(peer)});
}

int HcclRecv(void *dst, uint64_t count, int type, uint32_t peer, Communicator *comm, Stream stream) {
  return collective("Recv", comm, stream, {VALUE(dst), VALUE(count), VALUE(type), VALUE(peer)});
}

int HcclAlltoAll(void *src, uint64_t count, int type, void *dst, uint64_t, int, Communicator *comm, Stream stream) {
  return collective("AlltoAll", comm, stream, {VALUE(src), VALUE(dst), VALUE(count), VALUE(type)});
}

int HcclAlltoAllV(void *src, const uint64_t *sent, const uint64_t *sent_at, int type, void *dst, const uint64_t *got,
                  const uint64_t *got_at, int, Communicator *comm, Stream stream) {
  return collective("AlltoAllV", comm, stream,
                    {VALUE(src), VALUE(dst), VALUE(type), PER_MEMBER(sent), PER_MEMBER(sent_at), PER_MEMBER(got),
                     PER_MEMBER(got_at)});
}
}

#undef VALUE
#undef PER_MEMBER
