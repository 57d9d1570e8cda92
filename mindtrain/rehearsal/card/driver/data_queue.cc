// The queue that feeds batches to the card. Nothing comes back through one, so Print and TensorDump are not served.
#include "card.h"

namespace {
struct Channel {
  uint64_t slot, capacity;
  string name;
  std::atomic<uint64_t> sent{0};
  std::atomic<bool> is_stopped{false};

  uint64_t size() const { return sent - card().status->batches_taken[slot]; }
};

struct Column {
  int dtype;
  Dims shape;
  char *data;
  size_t size;
};

using Batch = std::vector<Column *>;
}  // namespace

extern "C" {
void *acltdtCreateChannelWithCapacity(uint32_t, const char *name, size_t capacity) {
  uint64_t slot = card().channels++;
  return slot < Card::kSlots ? new Channel{slot, capacity, name} : nullptr;
}

// A channel is never freed, because another thread may still be waiting on it.
int acltdtStopChannel(Channel *channel) { return channel->is_stopped = true, 0; }
int acltdtDestroyChannel(Channel *channel) { return acltdtStopChannel(channel); }
int acltdtQueryChannelSize(Channel *channel, size_t *size) { return *size = channel->size(), 0; }

void *acltdtCreateDataset() { return new Batch; }
int acltdtDestroyDataset(Batch *batch) { return delete batch, 0; }
int acltdtAddDataItem(Batch *batch, Column *column) { return batch->push_back(column), 0; }
size_t acltdtGetDatasetSize(Batch *batch) { return batch->size(); }
void *acltdtGetDataItem(Batch *batch, size_t index) { return batch->at(index); }
const char *acltdtGetDatasetName(Batch *) { return ""; }

void *acltdtCreateDataItem(int, const int64_t *dims, size_t rank, int dtype, char *data, size_t size) {
  return new Column{dtype, Dims(dims, dims + rank), data, size};
}

int acltdtDestroyDataItem(Column *column) { return delete column, 0; }
int acltdtGetDataTypeFromItem(Column *column) { return column->dtype; }
int acltdtReceiveTensor(Channel *, Batch *, int) { return usleep(100000), kQueueEmpty; }

int acltdtSendTensor(Channel *channel, Batch *batch, int) {
  if (!has_cards()) return 0;
  for (; channel->size() >= channel->capacity; usleep(10000))
    if (channel->is_stopped || card().status->failed) return kKernelFailed;
  string blob;
  string columns = json::list(batch->data(), batch->size(), [&](const Column *column) {
    blob.append(column->data, column->size);
    return json::array({json::number(column->dtype), json::list(column->shape), json::number(column->size)});
  });
  channel->sent++;
  card().tell({json::text("batch"), json::text(channel->name), json::number(channel->slot), columns}, blob.data(), blob.size());
  return 0;
}
}
