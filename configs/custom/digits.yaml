# A convolutional network on images. The Dataset and the module are found beside this file.
task: classification
data: {factory: "digits_convnet:load"}
model: {factory: "digits_convnet:ConvNet"}
fit:
  epochs: 15
  schedule: cosine
  loss: {factory: "torch.nn:CrossEntropyLoss", kwargs: {label_smoothing: 0.02}}
sweep:
  fit.lr: [0.01, 0.03, 0.1]
  model.kwargs.channels: [8, 16]
