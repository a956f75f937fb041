// Calls one TVM packed function, KERNEL, for each request on stdin. arm.py is the other end.
//
// All but the storages' bytes are 64-bit words.
//   request:  the number of storages; for each, its size and bytes
//             the number of arguments; for each, its kind and then its value, or for a tensor
//             its storage, byte offset, DLPack type code, bits, rank, sizes and strides
//   reply:    the function's result; each storage's bytes
// An error goes to stderr and ends the process.

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

enum { INTEGER, FLOAT, TENSOR };
enum { MAX_RANK = 4, GUARD = 1 << 20 };

int KERNEL(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result);

static void fail(const char* message) {
  fputs(message, stderr);
  exit(1);
}

// All that a kernel needs of TVM's runtime. It calls this to refuse its arguments.
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  fprintf(stderr, "%s: ", kind);
  for (int i = 0; i < count; i++) fputs(parts[i] ? parts[i] : "", stderr);
}

static void receive(void* into, size_t size) {
  if (fread(into, 1, size, stdin) != size) exit(0);  // the tests are over
}

static int64_t word(void) {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

typedef struct {
  char *mapping, *data;
  size_t mapped, size;
} Storage;

// It ends where a guard begins, so that reading or writing past its end is a crash.
static Storage receive_storage(void) {
  size_t size = word(), page = getpagesize(), room = (size + page - 1) / page * page;
  size_t mapped = GUARD + room + GUARD;
  char* mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED || (room && mprotect(mapping + GUARD, room, PROT_READ | PROT_WRITE)))
    fail("no memory for a storage");
  Storage storage = {mapping, mapping + GUARD + room - size, mapped, size};
  receive(storage.data, size);
  return storage;
}

typedef struct {
  DLTensor header;
  int64_t sizes[MAX_RANK], strides[MAX_RANK];
} Tensor;

static TVMFFIAny receive_argument(const Storage* storages, Tensor* tensor) {
  int64_t kind = word(), value = word();
  if (kind != TENSOR)  // a double's bits go through the union
    return (TVMFFIAny){.type_index = kind == FLOAT ? kTVMFFIFloat : kTVMFFIInt, .v_int64 = value};
  int64_t offset = word(), code = word(), bits = word(), rank = word();
  if (rank > MAX_RANK) fail("a tensor has too many dimensions");
  receive(tensor->sizes, rank * sizeof(int64_t));
  receive(tensor->strides, rank * sizeof(int64_t));
  tensor->header = (DLTensor){.data = storages[value].data + offset,
                              .device = {kDLCPU, 0},
                              .ndim = rank,
                              .dtype = {code, bits, 1},
                              .shape = tensor->sizes,
                              .strides = tensor->strides};
  return (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensor->header};
}

static void serve(void) {
  int64_t num_storages = word();
  Storage storages[num_storages];
  for (int i = 0; i < num_storages; i++) storages[i] = receive_storage();
  int64_t count = word();
  Tensor tensors[count];
  TVMFFIAny arguments[count], result = {0};
  for (int i = 0; i < count; i++) arguments[i] = receive_argument(storages, &tensors[i]);

  if (KERNEL(NULL, arguments, count, &result)) exit(1);

  fwrite(&result.v_int64, sizeof(int64_t), 1, stdout);
  for (int i = 0; i < num_storages; i++) {
    fwrite(storages[i].data, 1, storages[i].size, stdout);
    munmap(storages[i].mapping, storages[i].mapped);
  }
  fflush(stdout);
}

int main(void) {
  for (;;) serve();
}
