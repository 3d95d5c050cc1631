/* An external delegate for the tests. It computes float ADD, MUL and 1x1 DEPTHWISE_CONV_2D itself.
 *
 *   ops=ADD,MUL   takes only these kinds
 *   fault=ADD     gets this kind wrong
 *   crash=ADD     dies when it runs this kind
 *   bits=10       rounds results to this many bits of mantissa, as a device with narrow floats does
 *
 * LiteRT's wheel has no headers, so the structs below state as much of its C ABI as is needed.
 */
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, ERROR };
enum { FLOAT32 = 1 };
enum { ADD = 0, DEPTHWISE_CONV_2D = 4, MUL = 18, DELEGATE = 51 };

typedef struct { int size, data[]; } Ints;
typedef struct { int type; float *data; Ints *dims; char unused[88]; } Tensor;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; void *user_data; int *options; } Node;
typedef struct Context Context;
typedef struct Delegate Delegate;

typedef struct {
    void *(*init)(Context *, const char *, size_t);
    void (*free)(Context *, void *);
    int (*prepare)(Context *, Node *);
    int (*invoke)(Context *, Node *);
    void *profiling_string;
    int32_t code;
    const char *name;
    int version;
    void *unused[3];
} Registration;

struct Context {
    size_t tensor_count;
    int (*get_plan)(Context *, Ints **);
    Tensor *tensors;
    void *unused[4];
    int (*get_node)(Context *, int, Node **, Registration **);
    int (*replace_nodes)(Context *, Registration, const Ints *, Delegate *);
};

struct Delegate {
    void *data;
    int (*prepare)(Context *, Delegate *);
    void *unused[5];
    /* The rest is this delegate's own. Kinds are sets, with a bit for each code. */
    unsigned taken, faulty, fatal;
    int dropped_bits;
};

typedef struct { Delegate *delegate; Ints *nodes, *inputs, *outputs; } Assignment;

/* Each kind is y = x * scale + shift, with -1 for an operand that it lacks. */
typedef struct { unsigned kind; int x, scale, shift, y; float *scratch; } Step;
typedef struct { Delegate *delegate; int count; Step steps[]; } Partition;

static size_t size_of(const Tensor *tensor) {
    size_t size = 1;
    for (int i = 0; i < tensor->dims->size; i++) size *= tensor->dims->data[i];
    return size;
}

static int contains(const Ints *ints, int value) {
    for (int i = 0; i < ints->size; i++)
        if (ints->data[i] == value) return 1;
    return 0;
}

static int takes(const Delegate *delegate, const Tensor *tensors, const Node *node, int code) {
    if (code >= 32 || !(delegate->taken >> code & 1)) return 0;
    const Tensor *x = &tensors[node->inputs->data[0]], *y = &tensors[node->outputs->data[0]];
    size_t operand = size_of(&tensors[node->inputs->data[1]]);
    int activation = node->options[code == DEPTHWISE_CONV_2D ? 4 : 0];
    if (x->type != FLOAT32 || activation || !y->dims->size || size_of(x) != size_of(y)) return 0;
    return operand == (size_t)y->dims->data[y->dims->size - 1] || (code != DEPTHWISE_CONV_2D && operand == size_of(y));
}

static void *make_partition(Context *context, const char *buffer, size_t length) {
    const Assignment *assigned = (const Assignment *)buffer;
    Partition *partition = malloc(sizeof(Partition) + assigned->nodes->size * sizeof(Step));
    partition->delegate = assigned->delegate;
    partition->count = assigned->nodes->size;
    for (int i = 0; i < partition->count; i++) {
        Node *node;
        Registration *op;
        context->get_node(context, assigned->nodes->data[i], &node, &op);
        int *in = node->inputs->data, y = node->outputs->data[0];
        int scale = op->code == ADD ? -1 : in[1], shift = op->code == ADD ? in[1] : op->code == MUL ? -1 : in[2];
        /* The interpreter allocates only what leaves the partition. */
        float *scratch = contains(assigned->outputs, y) ? NULL : malloc(size_of(&context->tensors[y]) * sizeof(float));
        partition->steps[i] = (Step){1u << op->code, in[0], scale, shift, y, scratch};
    }
    return partition;
}

static void free_partition(Context *context, void *data) {
    Partition *partition = data;
    for (int i = 0; i < partition->count; i++) free(partition->steps[i].scratch);
    free(partition);
}

static float *element(Context *context, const Partition *partition, int tensor, size_t index) {
    float *data = context->tensors[tensor].data;
    for (int i = 0; i < partition->count; i++)
        if (partition->steps[i].y == tensor && partition->steps[i].scratch) data = partition->steps[i].scratch;
    return &data[index % size_of(&context->tensors[tensor])];
}

static int run_partition(Context *context, Node *node) {
    const Partition *partition = node->user_data;
    const Delegate *delegate = partition->delegate;
    for (const Step *step = partition->steps; step < partition->steps + partition->count; step++) {
        if (delegate->fatal & step->kind) raise(SIGSEGV);
        for (size_t i = 0; i < size_of(&context->tensors[step->y]); i++) {
            union { float value; uint32_t bits; } y = {*element(context, partition, step->x, i)};
            if (step->scale >= 0) y.value *= *element(context, partition, step->scale, i);
            if (step->shift >= 0) y.value += *element(context, partition, step->shift, i);
            if (delegate->faulty & step->kind) y.value = -y.value;
            y.bits &= ~0u << delegate->dropped_bits;
            *element(context, partition, step->y, i) = y.value;
        }
    }
    return OK;
}

static int claim_nodes(Context *context, Delegate *delegate) {
    Ints *plan;
    if (context->get_plan(context, &plan) != OK) return ERROR;
    Ints *claimed = calloc(plan->size + 1, sizeof(int));
    for (int i = 0; i < plan->size; i++) {
        Node *node;
        Registration *op;
        context->get_node(context, plan->data[i], &node, &op);
        if (takes(delegate, context->tensors, node, op->code)) claimed->data[claimed->size++] = plan->data[i];
    }
    Registration kernel = {make_partition, free_partition, NULL, run_partition, NULL, DELEGATE, "test", 1};
    int status = context->replace_nodes(context, kernel, claimed, delegate);
    free(claimed);
    return status;
}

static unsigned kinds_in(const char *names) {
    return !!strstr(names, "ADD") << ADD | !!strstr(names, "MUL") << MUL
         | !!strstr(names, "DEPTHWISE_CONV_2D") << DEPTHWISE_CONV_2D;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    Delegate *delegate = calloc(1, sizeof(Delegate));
    delegate->prepare = claim_nodes;
    delegate->taken = kinds_in("ADD,MUL,DEPTHWISE_CONV_2D");
    for (size_t i = 0; i < count; i++) {
        if (!strcmp(keys[i], "ops")) delegate->taken = kinds_in(values[i]);
        else if (!strcmp(keys[i], "fault")) delegate->faulty = kinds_in(values[i]);
        else if (!strcmp(keys[i], "crash")) delegate->fatal = kinds_in(values[i]);
        else if (!strcmp(keys[i], "bits")) delegate->dropped_bits = 23 - atoi(values[i]);
        else {
            report("unknown option");
            free(delegate);
            return NULL;
        }
    }
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
