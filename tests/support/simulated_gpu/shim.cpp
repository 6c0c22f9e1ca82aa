// Lets a CPU build of torch hold tensors whose device is cuda:0 and whose memory is the host's.
// It also keeps what torch's C++ side must see: the bytes in use, pinned memory and the current stream.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <set>

using namespace c10;

namespace {

const Device GPU(kCUDA, 0);

// Autograd sets this in its own thread, so a backward pass is on the stream of its forward pass.
thread_local StreamId stream_id = 0;

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::UNSAFE, GPU, stream_id); }
  Stream getDefaultStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream exchangeStream(Stream next) const noexcept override {
    return Stream(Stream::UNSAFE, GPU, std::exchange(stream_id, next.id()));
  }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Tensors are freed in any thread, with or without Python's lock. They are also freed while the process
// exits, so the set of pinned blocks is never destroyed.
std::mutex lock;
int64_t live_bytes = 0, peak_bytes = 0;
auto& pinned_blocks = *new std::set<const void*>;

void count(int64_t bytes) {
  std::lock_guard guard(lock);
  live_bytes += bytes;
  peak_bytes = std::max(peak_bytes, live_bytes);
}

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    std::lock_guard guard(lock);
    pinned_blocks.insert(data);
    return {data, data, release, Device(kCPU)};
  }
  static void release(void* data) {
    std::lock_guard guard(lock);
    pinned_blocks.erase(data);
    free_cpu(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_allocator;

// Keeps a storage alive while another device's tensor uses its memory.
struct Loan {
  Storage owner;
  int64_t counted_bytes;
  Loan(Storage storage, int64_t bytes) : owner(std::move(storage)), counted_bytes(bytes) { count(bytes); }
  ~Loan() { count(-counted_bytes); }
  static void end(void* loan) { delete static_cast<Loan*>(loan); }
};

// CUDA's allocator hands out multiples of 512 bytes.
int64_t rounded_size(const Storage& storage) { return (storage.nbytes() + 511) / 512 * 512; }

DataPtr borrow(const Storage& owner, Device device) {
  int64_t bytes = device.is_cuda() ? rounded_size(owner) : 0;
  return {const_cast<void*>(owner.data()), new Loan(owner, bytes), Loan::end, device};
}

// The storage on the GPU whose memory a host tensor has borrowed, if it has.
const Storage* lender_of(const TensorImpl* host) {
  auto* loan = host->storage().data_ptr().cast_context<Loan>(Loan::end);
  return loan ? &loan->owner : nullptr;
}

void point(TensorImpl* target, const TensorImpl* source, Device device, const Storage* existing) {
  const Storage& owner = source->storage();
  Storage storage = existing ? *existing
                             : Storage(Storage::use_byte_size_t(), owner.nbytes(), borrow(owner, device),
                                       GetCPUAllocator(), /*resizable=*/true);
  target->_change_backend_component_keys(device);
  target->set_storage_keep_dtype(std::move(storage));
  target->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(lock);
    return pinned_blocks.count(data);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {

// Makes `target` a CPU tensor on the memory of `gpu`.
void view_on_host(TensorImpl* target, TensorImpl* gpu) { point(target, gpu, Device(kCPU), nullptr); }

// Makes `target` a GPU tensor on the memory of `host`. Memory that is on the GPU already is not counted again.
void view_on_gpu(TensorImpl* target, TensorImpl* host) { point(target, host, GPU, lender_of(host)); }

// What view_on_gpu would add to the bytes in use.
int64_t bytes_to_claim(TensorImpl* host) { return lender_of(host) ? 0 : rounded_size(host->storage()); }

int64_t allocated() { std::lock_guard guard(lock); return live_bytes; }
int64_t peak() { std::lock_guard guard(lock); return peak_bytes; }
void reset_peak() { std::lock_guard guard(lock); peak_bytes = live_bytes; }

int64_t current_stream() { return stream_id; }
void set_stream(int64_t id) { stream_id = id; }
}
