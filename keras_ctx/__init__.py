from keras_ctx import layers
