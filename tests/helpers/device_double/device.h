// Makes the CPU behave as a device with one compute stream.
//
// Operators still run on the host. One that needs the result of a transfer blocks there, as a launch into a full queue
// would, and so does `item`. Every other only takes a place in the queue.
#pragma once
#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <iostream>
#include <list>

#include "stream.h"

using Tensors = std::vector<at::Tensor>;

// One collective, or one batch of sends and receives. It works on copies, so its result shows only after a wait.
struct Transfer {
  Tensors results, outputs;
  Stream* stream = nullptr;
  uint64_t number = 0;
  Clock::time_point deadline;
  std::atomic<bool> is_awaited = false, is_delivered = false;
  std::once_flag delivery;

  bool has_finished() const { return stream && stream->has_done(number); }

  void deliver() {
    WithoutGil without_gil;
    stream->wait_for(number);
    std::call_once(delivery, [this] {
      InsideDouble inside;
      c10::InferenceMode any_tensor;
      c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
      for (size_t i = 0; i < outputs.size(); i++)
        if (outputs[i].storage().nbytes()) outputs[i].variable_data().copy_(results[i]);
      is_delivered = true;
    });
  }

  bool writes(const at::Tensor& tensor) const {
    if (!tensor.defined() || !tensor.has_storage()) return false;
    return std::any_of(outputs.begin(), outputs.end(), [&](const at::Tensor& own) { return own.is_alias_of(tensor); });
  }
};

class Device {
 public:
  Stream compute;

  explicit Device(size_t depth) : compute(depth) {
    std::thread([this] { watch(); }).detach();
  }

  void add(std::shared_ptr<Transfer> transfer) {
    std::lock_guard lock(mutex_);
    transfers_.push_back(std::move(transfer));
  }

  // What `Work.wait` does: the stream waits, and the host does not.
  void order_after(const std::shared_ptr<Transfer>& transfer) {
    if (!transfer->is_awaited.exchange(true)) compute.launch([transfer] { transfer->deliver(); });
  }

  // Whether the stream has yet to put a result there.
  bool will_write(const at::Tensor& tensor) {
    for (auto& transfer : open_transfers())
      if (transfer->is_awaited && transfer->writes(tensor)) return true;
    return false;
  }

  // The job is taken to be free of races, so it gets its results even where its wait went unseen.
  void before_use(const Tensors& tensors) {
    for (auto& transfer : open_transfers()) {
      if (std::none_of(tensors.begin(), tensors.end(), [&](auto& tensor) { return transfer->writes(tensor); })) continue;
      compute.synchronize();
      transfer->deliver();
    }
  }

  void before_operator(const at::RecordFunction& call) {
    std::string_view name = call.name();
    if (is_inside_double || !name.starts_with("aten::") || open_transfers().empty() || makes_view(call)) return;
    if (name == "aten::_local_scalar_dense") compute.synchronize();
    Tensors tensors;
    for (auto& input : call.inputs()) {
      if (input.isTensor()) tensors.push_back(input.toTensor());
      if (input.isTensorList())
        for (const at::Tensor& tensor : input.toTensorVector()) tensors.push_back(tensor);
    }
    before_use(tensors);
    if (!compute.is_idle()) compute.launch([] {});
  }

 private:
  static bool makes_view(const at::RecordFunction& call) {
    auto schema = call.operator_schema();
    if (!schema || schema->returns().empty()) return false;
    auto* alias = schema->returns()[0].alias_info();
    return alias && !alias->isWrite();
  }

  // A delivered one stays while the stream may still be reading its result.
  std::vector<std::shared_ptr<Transfer>> open_transfers() {
    std::vector<std::shared_ptr<Transfer>> closed;
    std::lock_guard lock(mutex_);
    std::erase_if(transfers_, [&](auto& transfer) {
      bool is_closed = transfer->is_delivered && compute.is_idle();
      if (is_closed) closed.push_back(transfer);
      return is_closed;
    });
    return {transfers_.begin(), transfers_.end()};
  }

  void watch() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      std::lock_guard lock(mutex_);
      for (auto& transfer : transfers_) {
        if (transfer->has_finished() || Clock::now() < transfer->deadline) continue;
        std::cerr << "Watchdog caught collective operation timeout" << std::endl;
        std::abort();
      }
    }
  }

  std::mutex mutex_;
  std::list<std::shared_ptr<Transfer>> transfers_;
};

inline Device* the_device = nullptr;

struct Event {
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>(Clock::now());
  uint64_t number = 0;

  Event() {
    if (!the_device->compute.is_idle()) number = the_device->compute.launch([time = time] { *time = Clock::now(); });
  }
  bool query() const { return the_device->compute.has_done(number); }
  void synchronize() const { the_device->compute.wait_for(number); }
  double elapsed_time(const Event& later) const {
    TORCH_CHECK(query() && later.query(), "both events must have completed");
    return std::chrono::duration<double, std::milli>(*later.time - *time).count();
  }
};
