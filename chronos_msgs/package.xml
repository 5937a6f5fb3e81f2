<?xml version="1.0"?>
<package format="3">
  <name>chronos_msgs</name>
  <version>0.3.0</version>
  <description>Messages between the nodes of Chronos Policy for ROS 2.</description>
  <maintainer email="maintainers@example.org">Chronos Policy for ROS 2 maintainers</maintainer>
  <license>Apache-2.0</license>

  <buildtool_depend>ament_cmake</buildtool_depend>
  <buildtool_depend>rosidl_default_generators</buildtool_depend>
  <depend>action_msgs</depend>
  <exec_depend>rosidl_default_runtime</exec_depend>
  <member_of_group>rosidl_interface_packages</member_of_group>

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
