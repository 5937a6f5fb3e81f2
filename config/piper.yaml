# An AgileX Piper, as `start_single_piper.launch.py` of agilexrobotics/piper_ros (humble) starts it.
# Not run on hardware. Check each topic with `chronos doctor`; docs/robot-file.md explains every key.
# Keep the driver's `gripper_val_mutiple` at 1, and stop any joint_state_publisher.
version: 1

streams:
  camera:
    type: compressed_image
    topic: camera/image_raw/compressed
  joints:
    type: joints
    topic: joint_states_single
    names: [joint1, joint2, joint3, joint4, joint5, joint6]
  gripper:
    type: joints
    topic: joint_states_single
    names: [gripper]

arms:
  arm:
    action: joints
    state: joints
    controller:
      preset: joint_state
      topic: joint_states  # the launch file remaps the driver's joint_ctrl_single to it
    gripper:
      state: gripper
      command_index: 6  # the driver reads the seventh position, and closes if there is none
      width_m: [0, 0.07]
      deadband_m: 0.0005
    # A second Piper that is not enabled. The launch file would subscribe it to the follower's
    # commands, so use `ros2 run piper piper_single_ctrl --ros-args -r __ns:=/leader -p can_port:=can1`.
    operator:
      commands: {topic: leader/joint_states_single, type: sensor_msgs/msg/JointState}
      mode: absolute
      max_age_s: 0.25
    limits:
      joint_range_rad:  # the URDF's. Narrow them: there is no collision checking.
        joint1: [-2.61, 2.61]
        joint2: [0, 3.14]
        joint3: [-2.96, 0]
        joint4: [-1.74, 1.74]
        joint5: [-1.22, 1.22]
        joint6: [-2.09, 2.09]
      speed_rad_per_s: {joint1: 1.5, joint2: 1.5, joint3: 1.5, joint4: 2.5, joint5: 2.5, joint6: 2.5}
      acceleration_rad_per_s2: 12
      distance_rad: {joint4: 0.6, joint5: 0.6, joint6: 0.6}
