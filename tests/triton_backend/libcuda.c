/* A CUDA driver with no card behind it. It loads any module, and counts launches but runs none. */

enum { SUCCESS, INVALID_VALUE };
enum { MAX_THREADS_PER_BLOCK = 0, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97 };

struct launch { unsigned grid[3], block[3], shared_bytes; }; /* how a CUlaunchConfig begins */

int shared_bytes; /* of a program, set by whoever loads this */
long launches;

static char anything;

static int handle(void **result) { *result = &anything; return SUCCESS; }
static int number(int *result, int value) { *result = value; return SUCCESS; }

int cuCtxGetCurrent(void **context) { return handle(context); }
int cuDevicePrimaryCtxRetain(void **context) { return handle(context); }
int cuModuleLoadData(void **module) { return handle(module); }
int cuModuleGetFunction(void **function) { return handle(function); }
int cuDeviceGet(int *device, int ordinal) { return number(device, ordinal); }
int cuCtxGetDevice(int *device) { return number(device, 0); }

int cuDeviceGetAttribute(int *value, int attribute) {
    return number(value, attribute == MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_bytes : 0);
}

int cuFuncGetAttribute(int *value, int attribute) {
    return number(value, attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

int cuPointerGetAttribute(unsigned long long *value, int attribute, unsigned long long pointer) {
    *value = pointer;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
    *text = "the stand-in refuses this call";
    return SUCCESS;
}

int cuLaunchKernelEx(const struct launch *launch) {
    if (launch->grid[0] - 1 >= 0x7fffffff || launch->block[0] > 1024) return INVALID_VALUE;
    launches++;
    return SUCCESS;
}

#define IGNORED(name) int name(void) { return SUCCESS; }
IGNORED(cuCtxSetCurrent)
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuModuleUnload)

/* Triton links to these, but launching needs none. */
#define REFUSED(name) int name(void) { return INVALID_VALUE; }
REFUSED(cuCtxGetLimit)
REFUSED(cuCtxSetLimit)
REFUSED(cuDriverGetVersion)
REFUSED(cuStreamIsCapturing)
