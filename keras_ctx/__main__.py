from keras_ctx.cli import main

if __name__ == "__main__":
    main()
