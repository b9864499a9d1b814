"""Using a trained policy: acting, playing episodes, evaluation, video, recording and ONNX."""
