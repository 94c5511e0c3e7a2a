// Lets host memory call itself cuda:N in a CPU-only torch. It must be loaded before `import torch`.
#include <any>
#include <mutex>
#include <optional>
#include <sstream>

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <ATen/detail/CUDAHooksInterface.h>

using namespace c10;

static DeviceIndex owned_device = 0;

// Torch asks a guard for the current device and stream around every operation. There is one stream, which never waits.
struct Guard final : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return Device(kCUDA, owned_device); }
  Device exchangeDevice(Device) const override { return getDevice(); }

  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, Device(kCUDA, device.has_index() ? device.index() : owned_device));
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }

  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex getCurrentDevice() const override { return owned_device; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// A tensor's device is a protected member, which a subclass may point to.
struct OpenTensor : TensorImpl {
  static auto device_member() { return &OpenTensor::device_opt_; }
};

extern "C" void set_current(int index) { owned_device = index; }

// Say that a tensor is on cuda:index, or for a negative index on the CPU. Its memory stays where it is.
extern "C" void relabel(TensorImpl* tensor, int index) {
  Device device = index < 0 ? Device(kCPU) : Device(kCUDA, index);
  tensor->_change_backend_component_keys(device);
  tensor->*OpenTensor::device_member() = device;
  if (tensor->has_storage()) {
    tensor->storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  }
}

// The same for a storage by itself, which is how a sharded model frees its gathered weights.
extern "C" void relabel_storage(StorageImpl* storage, int index) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(index < 0 ? Device(kCPU) : Device(kCUDA, index));
}
