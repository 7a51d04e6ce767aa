/* Calls an exported header once for each line of input, and prints "right", "wrong" or the error.
 *
 *   transpose_a transpose_b m n k offset lda ldb ldc
 *
 * The queue is out of order, and the first argument, if any, is alpha. -DDOUBLE calls gemmgen_dgemm.
 * Only a matrix's own elements are touched, so a long pitch takes address space but no memory.
 */
#include <stdio.h>

#include "gemmgen.h"

#ifdef DOUBLE
#define float double
#define gemmgen_sgemm gemmgen_dgemm
#endif

static float alpha = 2;
static cl_context context;
static cl_command_queue queue;

static float value(size_t matrix, size_t row, size_t column)
{
    return (float)((row * 5 + column * (matrix + 2) + row * column) % 7) - 3;
}

static const char *multiply(int ta, int tb, size_t m, size_t n, size_t k, size_t offset, const size_t *pitch)
{
    static char text[32];
    const size_t rows[3] = {m, k, m}, columns[3] = {k, n, n};
    const int transposed[3] = {ta != 0 && ta != 111, tb != 0 && tb != 111, 0};
    cl_mem buffers[3];
    float line[4096];
    cl_event done;
    cl_int error;
    int wrong = 0;

    for (size_t i = 0; i < 3; i++) {
        const size_t lines = transposed[i] ? columns[i] : rows[i], length = transposed[i] ? rows[i] : columns[i];
        const size_t elements = offset + (k || i == 2 ? (lines - 1) * pitch[i] + length : 1);
        buffers[i] = clCreateBuffer(context, CL_MEM_READ_WRITE, elements * sizeof(float), NULL, &error);
        if (error)
            return "unallocated";
        for (size_t at = 0; length && at < lines; at++) {
            for (size_t j = 0; j < length; j++)
                line[j] = transposed[i] ? value(i, j, at) : value(i, at, j);
            clEnqueueWriteBuffer(queue, buffers[i], CL_TRUE, (offset + at * pitch[i]) * sizeof(float),
                                 length * sizeof(float), line, 0, NULL, NULL);
        }
    }
    error = gemmgen_sgemm(queue, ta, tb, m, n, k, alpha, buffers[0], offset, pitch[0], buffers[1], offset, pitch[1],
                          -1, buffers[2], offset, pitch[2], &done);
    for (size_t row = 0; !error && row < m; row++) {
        error = clEnqueueReadBuffer(queue, buffers[2], CL_TRUE, (offset + row * pitch[2]) * sizeof(float),
                                    n * sizeof(float), line, 1, &done, NULL);
        for (size_t column = 0; column < n; column++) {
            float expected = -value(2, row, column);
            for (size_t step = 0; step < k; step++)
                expected += alpha * value(0, row, step) * value(1, step, column);
            wrong += line[column] != expected;
        }
    }
    for (size_t i = 0; i < 3; i++)
        clReleaseMemObject(buffers[i]);
    if (!error)
        clReleaseEvent(done);
    sprintf(text, "%d", error);
    return error ? text : wrong ? "wrong" : "right";
}

int main(int argc, char **argv)
{
    cl_platform_id platform;
    cl_device_id device;
    int ta, tb;
    size_t m, n, k, offset, pitch[3];
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    if (argc > 1)
        alpha = (float)atof(argv[1]);
    while (scanf("%d %d %zu %zu %zu %zu %zu %zu %zu", &ta, &tb, &m, &n, &k, &offset, pitch, pitch + 1, pitch + 2) == 9)
        puts(multiply(ta, tb, m, n, k, offset, pitch));
    return 0;
}
