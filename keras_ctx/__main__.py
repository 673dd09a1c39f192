from keras_ctx.cli import main

main()
