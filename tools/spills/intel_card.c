/* Preloaded, this makes Mesa's Intel driver find a card with the PCI number in INTEL_CARD, so that its compiler can be
 * used. It answers within the process alone: the card is an anonymous file, and nothing ever runs on it. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <i915_drm.h>
#include <xf86drm.h>

static char node_path[] = "/none/renderD128"; /* the driver keeps 20 characters */
static int card = -1;
static ino_t card_inode;
static unsigned last_handle;

static int model(void) { return strtol(getenv("INTEL_CARD"), NULL, 16); }
static int is_discrete(void) { return model() >> 8 == 0x56; }

/* Listing */

static drmDevicePtr listed(void) {
  static char *nodes[DRM_NODE_MAX] = {node_path, node_path, node_path};
  static drmPciBusInfo bus = {.dev = 2};
  static drmPciDeviceInfo ids = {.vendor_id = 0x8086};
  static drmDevice device = {nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {.pci = &bus}, {.pci = &ids}};
  ids.device_id = model();
  return &device;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr *devices, int most) {
  if (devices) *devices = listed();
  return 1;
}

int drmGetDevice2(int file, uint32_t flags, drmDevicePtr *device) {
  *device = listed();
  return 0;
}

void drmFreeDevice(drmDevicePtr *device) {}
void drmFreeDevices(drmDevicePtr *devices, int count) {}

/* Opening */

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  if (strcmp(path, node_path)) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  if (card < 0) {
    struct stat status;
    card = memfd_create("card", 0);
    if (ftruncate(card, 1LL << 40) || fstat(card, &status)) return -1;
    card_inode = status.st_ino;
  }
  return dup(card);
}

int open(const char *, int, ...) __attribute__((alias("open64")));

int stat64(const char *path, struct stat64 *status) {
  return syscall(SYS_newfstatat, AT_FDCWD, strcmp(path, node_path) ? path : "/dev/null", status, 0);
}

/* The kernel driver's answers */

static int parameter(int which) {
  switch (which) {
    case I915_PARAM_CHIPSET_ID: return model();
    case I915_PARAM_MMAP_GTT_VERSION: return 4;
    case I915_PARAM_CS_TIMESTAMP_FREQUENCY: return 19200000;
    default: return 1;
  }
}

static void answer(struct drm_i915_query_item *item) {
  union {
    char room[512];
    struct drm_i915_query_topology_info topology;
    struct drm_i915_query_engine_info engines;
    struct drm_i915_query_memory_regions memory;
  } reply = {0};
  switch (item->query_id) {
    case DRM_I915_QUERY_TOPOLOGY_INFO:
    case DRM_I915_QUERY_GEOMETRY_SUBSLICES: /* a slice of three subslices, each of eight units */
      reply.topology.max_slices = 1, reply.topology.max_subslices = 3, reply.topology.max_eus_per_subslice = 8;
      reply.topology.subslice_offset = 1, reply.topology.subslice_stride = 1;
      reply.topology.eu_offset = 2, reply.topology.eu_stride = 1;
      memcpy(reply.topology.data, "\x01\x07\xff\xff\xff", 5);
      break;
    case DRM_I915_QUERY_ENGINE_INFO: reply.engines.num_engines = 1; break;
    case DRM_I915_QUERY_MEMORY_REGIONS:
      reply.memory.num_regions = 1 + is_discrete();
      for (unsigned i = 0; i < reply.memory.num_regions; i++) {
        reply.memory.regions[i].region.memory_class = i;
        reply.memory.regions[i].probed_size = reply.memory.regions[i].unallocated_size = 8ULL << 30;
      }
      break;
    default: item->length = -EINVAL; return;
  }
  if (item->length) memcpy((void *)item->data_ptr, &reply, sizeof reply);
  item->length = sizeof reply;
}

#define REQUEST(name) case _IOC_NR(DRM_IOCTL_##name)
#define AS(name) ((struct drm_##name *)data)

int ioctl(int file, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *data = va_arg(rest, void *);
  va_end(rest);
  struct stat status;
  if (card < 0 || fstat(file, &status) || status.st_ino != card_inode) return syscall(SYS_ioctl, file, request, data);
  switch (_IOC_NR(request)) {
    REQUEST(VERSION):
      if (AS(version)->name) memcpy(AS(version)->name, "i915", 4);
      if (AS(version)->date) *AS(version)->date = 0;
      if (AS(version)->desc) *AS(version)->desc = 0;
      AS(version)->name_len = 4, AS(version)->date_len = 1, AS(version)->desc_len = 1;
      break;
    REQUEST(GET_CAP): AS(get_cap)->value = 1; break;
    REQUEST(I915_GETPARAM): *AS(i915_getparam)->value = parameter(AS(i915_getparam)->param); break;
    REQUEST(I915_QUERY):
      for (unsigned i = 0; i < AS(i915_query)->num_items; i++)
        answer((struct drm_i915_query_item *)AS(i915_query)->items_ptr + i);
      break;
    REQUEST(I915_GEM_CONTEXT_GETPARAM):
      AS(i915_gem_context_param)->value = AS(i915_gem_context_param)->param == I915_CONTEXT_PARAM_GTT_SIZE ? 1ULL << 48 : 0;
      break;
    REQUEST(I915_GEM_GET_APERTURE): AS(i915_gem_get_aperture)->aper_size = 1ULL << 32; break;
    REQUEST(SYNCOBJ_CREATE): AS(syncobj_create)->handle = ++last_handle; break;
    REQUEST(I915_GEM_CONTEXT_CREATE): AS(i915_gem_context_create)->ctx_id = ++last_handle; break;
    REQUEST(I915_GEM_CREATE):
    REQUEST(I915_GEM_CREATE_EXT): AS(i915_gem_create)->handle = ++last_handle; break;
    REQUEST(I915_GEM_MMAP_OFFSET):
      AS(i915_gem_mmap_offset)->offset = (uint64_t)(AS(i915_gem_mmap_offset)->handle % 1000) << 30;
      break;
  }
  return 0;
}
