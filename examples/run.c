// Loads a model and the kernels' library through ONNX Runtime's C API, and runs it. docs/guides/kernels.md has the
// commands. The model is that page's neighbour sum: 100 nodes of 64 features, and 500 weighted edges.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kNodes = 100, kFeatures = 64, kEdges = 500 };

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) {
    return;
  }
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static OrtValue* tensor(void* data, size_t bytes, const int64_t* shape, size_t rank, ONNXTensorElementDataType type) {
  OrtMemoryInfo* memory;
  OrtValue* value;
  check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  check(ort->CreateTensorWithDataAsOrtValue(memory, data, bytes, shape, rank, type, &value));
  ort->ReleaseMemoryInfo(memory);
  return value;
}

int main(int count, char** arguments) {
  if (count != 3) {
    return fprintf(stderr, "usage: %s MODEL LIBRARY\n", arguments[0]), 2;
  }
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &environment));
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, arguments[2]));  // the one line that the kernels need
  check(ort->CreateSession(environment, arguments[1], options, &session));

  // Each feature of a node is its number, and node i receives five edges from node i + 1.
  static float x[kNodes * kFeatures], weight[kEdges];
  static int64_t source[kEdges], destination[kEdges];
  for (int at = 0; at < kNodes * kFeatures; ++at) {
    x[at] = at / kFeatures;
  }
  for (int edge = 0; edge < kEdges; ++edge) {
    source[edge] = (edge + 1) % kNodes, destination[edge] = edge % kNodes, weight[edge] = 0.5f;
  }
  const int64_t nodes[] = {kNodes, kFeatures}, edges[] = {kEdges};
  const char* names[] = {"x", "source", "destination", "weight"};
  const char* output_name = "sums";
  OrtValue* inputs[] = {
      tensor(x, sizeof x, nodes, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
      tensor(source, sizeof source, edges, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
      tensor(destination, sizeof destination, edges, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
      tensor(weight, sizeof weight, edges, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
  };
  OrtValue* output = NULL;
  float* sums;
  check(ort->Run(session, NULL, names, (const OrtValue* const*)inputs, 4, &output_name, 1, &output));
  check(ort->GetTensorMutableData(output, (void**)&sums));
  printf("%g %g %g\n", sums[0], sums[kFeatures], sums[2 * kFeatures]);

  ort->ReleaseValue(output);
  for (int at = 0; at < 4; ++at) {
    ort->ReleaseValue(inputs[at]);
  }
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(environment);
  return 0;
}
