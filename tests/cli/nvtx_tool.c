// A tool for NVTX_INJECTION64_PATH. It prints a line on standard output as each range begins:
//     DOMAIN COLOUR OUTER>INNER>NAME
// and "start NAME" and "end" for those that do not nest. It aborts if a range is left open.
#define NVTX_NO_IMPL
#include <assert.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

enum { DEEPEST = 16, RANGE_ID = 7 };

static char domain_name[64], registered[64], path[4096];
static size_t lengths[DEEPEST];
static int depth;

static nvtxDomainHandle_t create_domain(const char *name) {
    snprintf(domain_name, sizeof domain_name, "%s", name);
    return (nvtxDomainHandle_t)domain_name;
}

static nvtxStringHandle_t register_string(nvtxDomainHandle_t domain, const char *text) {
    snprintf(registered, sizeof registered, "%s@%s", text, (const char *)domain);
    return (nvtxStringHandle_t)registered;
}

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range) {
    assert(range->version == NVTX_VERSION && range->size == sizeof *range && depth < DEEPEST);
    assert(range->messageType == NVTX_MESSAGE_TYPE_ASCII && range->colorType == NVTX_COLOR_ARGB);
    size_t length = lengths[depth] = strlen(path);
    snprintf(path + length, sizeof path - length, "%s%s", depth ? ">" : "", range->message.ascii);
    printf("%s %08X %s\n", (const char *)domain, range->color, path);
    return depth++;
}

static int pop(nvtxDomainHandle_t domain) {
    assert(domain == (nvtxDomainHandle_t)domain_name && depth > 0);
    path[lengths[--depth]] = '\0';
    return depth;
}

static nvtxRangeId_t start(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range) {
    assert(domain && range->messageType == NVTX_MESSAGE_TYPE_REGISTERED && depth == 0);
    printf("start %s\n", (const char *)range->message.registered);
    return RANGE_ID;
}

static void end(nvtxDomainHandle_t domain, nvtxRangeId_t id) {
    assert(domain && id == RANGE_ID && depth == 0);
    puts("end");
}

__attribute__((destructor)) static void check_balance(void) {
    assert(depth == 0);
}

__attribute__((visibility("default"))) int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get);

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
    const NvtxExportTableCallbacks *callbacks = get(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table = NULL;
    unsigned size = 0;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *table[NVTX_CBID_CORE2_DomainRegisterStringA] = (NvtxFunctionPointer)register_string;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    *table[NVTX_CBID_CORE2_DomainRangeStartEx] = (NvtxFunctionPointer)start;
    *table[NVTX_CBID_CORE2_DomainRangeEnd] = (NvtxFunctionPointer)end;
    return 1;
}
